/* Calls libjpeg, whose errors leave by longjmp. That must not cross a frame of Rust's.
 *
 * The library is whichever Pillow has loaded, so its header is not at hand. The structures below
 * name the leading fields, which all versions share, and leave room for the rest. */

#include <setjmp.h>
#include <stddef.h>
#include <string.h>

struct decoder;

struct errors {
    void (*fail)(struct decoder *);
    void (*warn)(struct decoder *, int);
    void *other_methods[3];
    int code;
    int parameter;
    char rest[512];
    jmp_buf escape;
};

struct decoder {
    struct errors *errors;
    void *memory, *progress, *client;
    int is_decoder, state;
    void *source;
    unsigned width, height;
    int bands;
    char rest[2048];
};

/* `Functions` in mod.rs. */
struct functions {
    void *(*std_error)(struct errors *);
    void (*create)(struct decoder *, int, size_t);
    void (*mem_src)(struct decoder *, const unsigned char *, unsigned long);
    int (*read_header)(struct decoder *, int);
    int (*start)(struct decoder *);
    void (*crop)(struct decoder *, unsigned *, unsigned *);
    unsigned (*skip)(struct decoder *, unsigned);
    unsigned (*read)(struct decoder *, unsigned char **, unsigned);
    void (*destroy)(struct decoder *);
    int version;
    int decoder_bytes;
};

/* `Request` in mod.rs. */
struct request {
    const unsigned char *file;
    size_t file_bytes;
    unsigned width, height, bands;
    unsigned left, columns, top, rows;
    unsigned char *out;
    /* If it is set, this reads the Huffman codes in libjpeg's place. */
    int (*read_unit)(void *reader, short **blocks);
    void *reader;
};

/* The start of libjpeg's module for the codes. The decoder ends in pointers to its modules, and
 * this is the fifth from the end. */
struct entropy {
    void (*start_pass)(struct decoder *);
    int (*read_unit)(struct decoder *, short **);
};

static struct entropy *entropy_of(const struct functions *jpeg, struct decoder *decoder) {
    struct entropy *entropy;
    memcpy(&entropy, (char *)decoder + jpeg->decoder_bytes - 5 * sizeof entropy, sizeof entropy);
    return entropy;
}

static int read_unit(struct decoder *decoder, short **blocks) {
    const struct request *job = decoder->client;
    return job->read_unit(job->reader, blocks);
}

static void fail(struct decoder *decoder) { longjmp(decoder->errors->escape, 1); }

/* Pillow ignores warnings too. */
static void ignore(struct decoder *decoder, int level) { (void)decoder, (void)level; }

static void prepare(const struct functions *jpeg, struct decoder *decoder, struct errors *errors) {
    jpeg->std_error(errors);
    errors->fail = fail;
    errors->warn = ignore;
    decoder->errors = errors;
}

/* The library refuses a wrong version or size of the structure, and names the right one. */
static int expected(const struct functions *jpeg, int version) {
    struct errors errors = {0};
    struct decoder decoder = {0};
    prepare(jpeg, &decoder, &errors);
    if (!setjmp(errors.escape)) jpeg->create(&decoder, version, 0);
    return *(volatile int *)&errors.parameter;
}

int potluck_jpeg_introduce(struct functions *jpeg) {
    jpeg->version = expected(jpeg, 0);
    jpeg->decoder_bytes = expected(jpeg, jpeg->version);
    return jpeg->decoder_bytes > 0 && (size_t)jpeg->decoder_bytes <= sizeof(struct decoder);
}

static int run(const struct functions *jpeg, struct decoder *decoder, const struct request *job) {
    jpeg->create(decoder, jpeg->version, jpeg->decoder_bytes);
    jpeg->mem_src(decoder, job->file, job->file_bytes);
    jpeg->read_header(decoder, 1);
    if (decoder->width != job->width || decoder->height != job->height) return 0;
    if ((unsigned)decoder->bands != job->bands || !jpeg->start(decoder)) return 0;
    if (job->reader) {
        decoder->client = (void *)job;
        entropy_of(jpeg, decoder)->read_unit = read_unit;
    }

    unsigned left = job->left, columns = job->columns;
    jpeg->crop(decoder, &left, &columns);
    if (left != job->left || columns != job->columns) return 0;
    if (job->top && jpeg->skip(decoder, job->top) != job->top) return 0;
    for (size_t y = 0; y < job->rows; y++) {
        unsigned char *row = job->out + y * columns * job->bands;
        if (jpeg->read(decoder, &row, 1) != 1) return 0;
    }
    return 1;
}

/* Returns whether all the rows were written. */
int potluck_jpeg_decode(const struct functions *jpeg, const struct request *job) {
    struct errors errors = {0};
    struct decoder decoder = {0};
    volatile int is_done = 0;
    prepare(jpeg, &decoder, &errors);
    if (!setjmp(errors.escape)) is_done = run(jpeg, &decoder, job);
    jpeg->destroy(&decoder);
    return is_done;
}
