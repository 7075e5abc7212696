//! The tiny MiniCPM-V 4.7 and the input that are used when none is given.

pub const DEFAULT_PROMPT: &str = include_str!("../../../fixtures/default/prompt.txt").trim_ascii_end();
pub const DEFAULT_PICTURE: &[u8] = include_bytes!("../../../fixtures/default/picture.png");

macro_rules! files {
    ($($name:literal),*) => {
        [$(($name, include_bytes!(concat!("../../../fixtures/models/minicpmv4_7/", $name)).as_slice())),*]
    };
}

static FILES: [(&str, &[u8]); 6] = files![
    "chat_template.jinja",
    "config.json",
    "model.safetensors",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json"
];

pub fn file(name: &str) -> Option<&'static [u8]> {
    FILES.iter().find(|(file, _)| *file == name).map(|(_, bytes)| *bytes)
}
