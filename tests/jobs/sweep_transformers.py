"""A Hugging Face Trainer script that knows nothing of Potluck."""

import random

import datasets
import transformers

from jobs.sweep import EPOCHS, ROWS, count_call, meet, parser


def masked(rows):
    for _ in rows["tokens"]:
        count_call(args.folder)
    inputs = [[token * (random.random() > 0.2) for token in row] for row in rows["tokens"]]
    return {"input_ids": inputs, "labels": rows["tokens"]}


class Meeting(transformers.TrainerCallback):
    def on_step_begin(self, *_, **__):
        meet(args.folder, "began")


args = parser.parse_args()
if __name__ == "__main__":
    texts = datasets.Dataset.from_dict({"tokens": [[row % 64, row // 64] for row in range(ROWS)]})
    config = transformers.GPT2Config(vocab_size=64, n_positions=4, n_embd=8, n_layer=1, n_head=1)
    arguments = transformers.TrainingArguments(
        args.folder / str(args.lr),
        learning_rate=args.lr,
        per_device_train_batch_size=args.batch_size,
        num_train_epochs=EPOCHS,
        dataloader_num_workers=1,
        remove_unused_columns=False,
        save_strategy="no",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=texts.with_transform(masked), callbacks=[Meeting()]
    )
    trainer.train()
    meet(args.folder, "ended")
