//! What llama.cpp's files call a checkpoint's tensors.

const TABLE: &str = include_str!("../../../../reference/layerbisect/reference/weights/gguf_names.txt");

/// The name with `{N}` in place of its first number, and that number.
pub fn without_layer(name: &str) -> (String, Option<usize>) {
    let mut parts: Vec<&str> = name.split('.').collect();
    let found = (1..parts.len().saturating_sub(1)).find_map(|at| Some((at, parts[at].parse().ok()?)));
    if let Some((at, _)) = found {
        parts[at] = "{N}";
    }
    (parts.join("."), found.map(|(_, layer)| layer))
}

/// The names that a file may use; none if the table lacks the tensor.
pub fn gguf_names(name: &str, deepstack_layers: &[usize]) -> Vec<String> {
    let (pattern, layer) = without_layer(name);
    let ending = [".weight", ".bias"].into_iter().find(|ending| pattern.ends_with(ending)).unwrap_or("");
    let stem = format!(".{}", &pattern[..pattern.len() - ending.len()]);
    let layer = layer.unwrap_or_default();
    let layer = *deepstack_layers.get(layer).filter(|_| stem.contains("deepstack")).unwrap_or(&layer);
    let mut rules = TABLE.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once(' '));
    let targets = rules.find(|(end, _)| stem.ends_with(&format!(".{end}"))).map_or("", |(_, targets)| targets);
    targets.split_whitespace().map(|target| target.replace("{N}", &layer.to_string()) + ending).collect()
}

pub fn is_text(name: &str) -> bool {
    gguf_names(name, &[]).iter().any(|target| is_text_in_gguf(target))
}

pub fn is_text_in_gguf(name: &str) -> bool {
    !name.starts_with("v.") && !name.starts_with("mm.")
}
