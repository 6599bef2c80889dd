fn main() {
    println!("cargo::rerun-if-changed=src/jpeg/decode.c");
    cc::Build::new().file("src/jpeg/decode.c").compile("potluck_jpeg");
}
