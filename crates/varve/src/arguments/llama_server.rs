//! Tells a user who types llama-server's flags what to write instead.

use std::ffi::OsString;

use clap::Command;
use varve_hub::redact_urls;

use crate::settings::find_arg;

enum Advice {
    /// varve's spelling. `{}` stands for the value.
    Write(&'static str),
    /// The same, where the value changes too. The function is given that, and returns `None` if it makes no sense.
    Convert(fn(&str) -> Option<String>, &'static str),
    /// Why varve does not need it.
    Needless(&'static str),
    /// What to do, where that is not just another flag.
    Other(&'static str),
}

use Advice::{Convert, Needless, Other, Write};

/// Each entry has all spellings of some flags, separated by spaces.
const FLAGS: &[(&str, Advice)] = &[
    ("-m --model -hf -hfr --hf-repo -mu --model-url", Convert(model, "give the model without a flag")),
    ("-hff --hf-file", Other("name the file after its repository, as in owner/repo:FILE")),
    ("-hft --hf-token", Other("set the environment variable HF_TOKEN")),
    ("--models-dir", Other("name the models, as in `varve serve FOLDER/*.gguf`")),
    ("--models-preset", Other("write --config FILE, with a table [models.NAME] for each model")),
    ("-cl --cache-list", Other("run `varve list`")),
    ("--list-devices", Other("run `varve doctor`")),
    ("--completion-bash", Other("run `varve completions bash`")),
    ("--check-tensors", Other("run `varve inspect MODEL`")),
    ("-a", Write("--model-name {}")),
    ("-c --ctx-size", Convert(context, "write --max-context N")),
    (
        "-np --parallel",
        Convert(|it| Some(format!("write --batch {}", positive_or_auto(it)?)), "write --batch N"),
    ),
    ("-t", Convert(|it| Some(format!("write --threads {}", positive_or_auto(it)?)), "write --threads N")),
    ("-ub --ubatch-size", Write("--prefill {}")),
    ("-ctk --cache-type-k -ctv --cache-type-v", Convert(kv_format, "write --kv fp16, int8, k8v4 or q4_0")),
    ("-ngl --gpu-layers --n-gpu-layers", Convert(gpu_layers, PLACED)),
    ("-dev --device", Convert(devices, "write --gpu 0,1, with the numbers that `varve doctor` shows")),
    ("-mg --main-gpu", Write("--gpu {}")),
    ("-ts --tensor-split", Other("write --gpu all; varve finds the split, or takes it from --layer-split K")),
    (
        "-sm --split-mode",
        Other("varve splits by layers; --gpu all uses every GPU, and --gpu 0 only the first"),
    ),
    ("-fitt --fit-target --models-memory-margin", Write("--vram-reserve-mib {}")),
    ("-cram --cache-ram", Convert(cache_ram, "write --conversation-cache-mib N")),
    ("--slot-save-path", Write("--conversation-dir {}")),
    ("--sleep-idle-seconds", Write("--idle-unload {}")),
    ("-mm", Write("--mmproj {}")),
    ("-mmu --mmproj-url", Write("--mmproj {}")),
    ("--mmproj-auto", Write("--vision")),
    ("-md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf", Other(DRAFT_MODEL)),
    ("--spec-draft-n-max --draft --draft-n --draft-max", Convert(drafts, "write --spec N, with one more")),
    ("--spec-draft-p-min --draft-p-min", Write("--spec-min-p {}")),
    ("--chat-template-file", Write("--chat-template {}")),
    (
        "--chat-template-kwargs",
        Other("write --reasoning-effort LEVEL, or send chat_template_kwargs in requests"),
    ),
    ("-rea --reasoning", Convert(reasoning, "write --reasoning-effort LEVEL")),
    ("--cors-origins", Write("--allow-origin {}")),
    ("--api-key-file", Other("set the environment variable VARVE_API_KEY, or api-key in the settings")),
    ("--ssl-key-file --ssl-cert-file --api-prefix", Other("put a gateway in front; see deploy/nginx.conf")),
    ("--log-file", Other("redirect the standard error, as in 2> FILE")),
    ("--temp", Write("--temperature {}")),
    ("-s --seed", Write("--seed {}")),
    ("-n --predict --n-predict", Write("--max-tokens {}")),
    ("-sys --system-prompt", Other("write --system TEXT for `varve run`")),
    ("-p --prompt", Other("give the prompt after the model, as in `varve run MODEL PROMPT`")),
    (
        "-l --logit-bias --ignore-eos -j --json-schema -jf --json-schema-file -r --reverse-prompt --no-cache-prompt",
        Other("this is a field of each request; see docs/api.md"),
    ),
    (
        "-cmoe --cpu-moe -ncmoe --n-cpu-moe -ncffn --n-cpu-ffn -ot --override-tensor --moe-cache-mib \
         --moe-cache-cpu-share -fit --fit -fitc --fit-ctx -kvo --kv-offload -nkvo --no-kv-offload --op-offload \
         --no-op-offload --no-host --mmproj-offload --no-mmproj-offload -mmdev --mmproj-device -ngld \
         --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl -devd --device-draft --spec-draft-device",
        Needless("varve places the layers and the experts itself, and `varve plan` shows how"),
    ),
    (
        "--mlock --mmap --no-mmap -lm --load-mode -lzm --lazy-mode -dio --direct-io --numa --repack -nr --no-repack \
         --ple --shard",
        Needless("varve decides itself what to keep in RAM; --resident-budget-gib limits that"),
    ),
    (
        "-b --batch-size -tb --threads-batch --threads-http -C --cpu-mask -Cr --cpu-range --cpu-strict --prio --poll \
         --warmup --no-warmup -to --timeout --sse-ping-interval --keep --swa-full -kvu --kv-unified -no-kvu \
         --no-kv-unified --reasoning-format --reasoning-preserve --spm-infill",
        Needless("varve decides this itself"),
    ),
    (
        "--cache-prompt --cache-reuse -ctxcp --ctx-checkpoints --swa-checkpoints -cms --checkpoint-min-step -sps \
         --slot-prompt-similarity --cache-idle-slots",
        Needless("the prefix cache is always on, and places its checkpoints itself"),
    ),
    (
        "--spec-type --spec-default --spec-draft-n-min --draft-min --draft-n-min",
        Needless("drafts are on by default, from the model's draft head and from the prompt"),
    ),
    (
        "--jinja -fa --flash-attn -cb --cont-batching --metrics --slots --props --ui --webui --models-autoload \
         --prefill-assistant --no-context-shift --no-mmproj --no-mmproj-auto --perf -cnv --conversation",
        Needless("varve always works this way"),
    ),
    ("--offline", Needless("a model that is on this PC needs no network")),
    (
        "--lora --lora-scaled --control-vector --control-vector-scaled --embedding --embeddings --rerank --reranking \
         --pooling --rpc --override-kv --grammar --grammar-file --context-shift --no-jinja --no-ui --no-webui \
         --no-slots --no-models-autoload --rope-freq-base --rope-freq-scale --yarn-orig-ctx --yarn-ext-factor \
         --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast --samplers --sampler-seq --sampling-seq --typical \
         --typical-p --top-nsigma --top-n-sigma --xtc-probability --xtc-threshold --dry-multiplier --dry-base \
         --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker --dynatemp-range --dynatemp-exp --mirostat \
         --mirostat-lr --mirostat-ent --reasoning-budget-message -v --verbose -lv --verbosity --log-verbosity \
         --log-disable --log-colors --log-prefix --log-timestamps --no-perf --path --tags",
        Other("varve has nothing like it; leave it out"),
    ),
];

const PLACED: &str = "not needed: varve fills the GPU itself, and `varve plan` shows how";
const DRAFT_MODEL: &str = "write --mtp FILE for the model's draft head; varve takes no separate draft model";

fn model(value: &str) -> Option<String> {
    Some(format!("give the model without a flag, as in `varve serve {value}`"))
}

/// llama-server takes 0 or -1 for its own choice.
fn positive_or_auto(value: &str) -> Option<&str> {
    Some(if value.parse::<i64>().ok()? > 0 { value } else { "auto" })
}

fn context(value: &str) -> Option<String> {
    Some(format!("write --max-context {}, which is for each sequence", positive_or_auto(value)?))
}

fn kv_format(value: &str) -> Option<String> {
    let format = match value {
        "f16" | "bf16" | "f32" => "fp16",
        "q8_0" => "int8",
        "q4_0" => "q4_0",
        _ => return None,
    };
    Some(format!("write --kv {format}, for keys and values alike; --kv k8v4 has 8-bit keys and 4-bit values"))
}

fn gpu_layers(value: &str) -> Option<String> {
    (value == "0").then(|| "write --gpu none".to_owned())
}

fn devices(value: &str) -> Option<String> {
    let numbers = value.split(',').map(|device| {
        device.strip_prefix("CUDA").or(device.strip_prefix("ROCm")).or((device == "none").then_some(device))
    });
    Some(format!("write --gpu {}", numbers.collect::<Option<Vec<_>>>()?.join(",")))
}

fn cache_ram(value: &str) -> Option<String> {
    Some(format!("write --conversation-cache-mib {}", if value == "-1" { "auto" } else { value }))
}

/// `--spec` counts the last token too.
fn drafts(value: &str) -> Option<String> {
    Some(format!("write --spec {}", u64::from(value.parse::<u32>().ok()?) + 1))
}

fn reasoning(value: &str) -> Option<String> {
    Some(
        if value == "off" { "write --reasoning-effort none" } else { "not needed: a model thinks if it can" }
            .to_owned(),
    )
}

/// A line for each of llama-server's flags among the `words` that `verb` does not take. Clap's own complaint would name
/// only the first, would take `-hf` for `-h`, and would suggest whatever flag looks alike.
pub fn advice(verb: &Command, words: &[OsString]) -> Vec<String> {
    let words: Vec<_> =
        words.iter().map(|word| word.to_string_lossy()).take_while(|word| word != "--").collect();
    let mut lines = Vec::new();
    for (index, word) in words.iter().enumerate() {
        let (flag, joined) =
            word.split_once('=').map_or((&**word, None), |(flag, value)| (flag, Some(value)));
        // llama-server takes underscores for the dashes in a long flag.
        let spelling = flag.replace('_', "-");
        let is_own = flag.strip_prefix("--").is_some_and(|long| takes(verb, long));
        let known = FLAGS.iter().find(|(flags, _)| flags.split_whitespace().any(|it| it == spelling));
        let Some((_, advice)) = known.filter(|_| !is_own) else { continue };
        let is_value = |next: &&str| !next.starts_with('-') || next.parse::<f64>().is_ok();
        let value = joined.or(words.get(index + 1).map(|next| &**next).filter(is_value)).map(redact_urls);
        lines.push(format!("{flag}: {}", advice.for_value(verb, value.as_deref())));
    }
    lines
}

fn takes(verb: &Command, long: &str) -> bool {
    find_arg(verb, long).is_some_and(|arg| !arg.is_positional())
}

impl Advice {
    fn for_value(&self, verb: &Command, value: Option<&str>) -> String {
        match self {
            Write(spelling) => {
                let long = spelling.trim_start_matches('-').split(' ').next().unwrap_or_default();
                let spelling = spelling.replace("{}", value.unwrap_or("VALUE"));
                match (takes(verb, long), long) {
                    (true, _) => format!("write {spelling}"),
                    (false, "seed" | "max-tokens") => {
                        format!("send {} in each request", long.replace('-', "_"))
                    }
                    (false, _) => {
                        format!("not needed for `varve {}`; `varve serve` has {spelling}", verb.get_name())
                    }
                }
            }
            Convert(convert, otherwise) => value.and_then(convert).unwrap_or_else(|| (*otherwise).to_owned()),
            Needless(reason) => format!("not needed: {reason}"),
            Other(text) => (*text).to_owned(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advice_for(verb: &str, line: &str) -> Vec<String> {
        let words: Vec<OsString> = line.split(' ').map(OsString::from).collect();
        advice(crate::command().find_subcommand(verb).unwrap(), &words)
    }

    #[test]
    fn each_flag_gets_varves_spelling_with_its_value() {
        for (verb, typed, expected) in [
            ("serve", "-hf o/r:Q8_0", "-hf: give the model without a flag, as in `varve serve o/r:Q8_0`"),
            ("serve", "--model=m.gguf", "`varve serve m.gguf`"),
            ("serve", "-c 65536", "--max-context 65536"),
            ("serve", "--ctx_size 0", "--max-context auto"),
            ("serve", "--parallel -1", "--batch auto"),
            ("serve", "-ngl 0", "--gpu none"),
            ("serve", "-ngl 99", "not needed"),
            ("serve", "--n-cpu-moe 30", "not needed"),
            ("serve", "--cache-type-k q8_0", "--kv int8"),
            ("serve", "--device CUDA0,CUDA2", "--gpu 0,2"),
            ("serve", "--draft-max 3", "--spec 4"),
            ("serve", "--seed 1", "send seed in each request"),
            ("run", "-s 1", "write --seed 1"),
            ("serve", "-hft SECRET", "HF_TOKEN"),
            ("serve", "-mu https://me:SECRET@a.test/m.gguf", "a.test"),
        ] {
            let lines = advice_for(verb, typed);
            assert!(
                lines.len() == 1 && lines[0].contains(expected) && !lines[0].contains("SECRET"),
                "{lines:?}"
            );
        }
        assert!(advice_for("run", "m --seed 1 --top-k 2 -- -c").is_empty());
    }

    #[test]
    fn the_advice_names_only_flags_that_exist_and_no_flag_comes_twice() {
        let command = crate::command();
        let exists = |long: &str| {
            ["serve", "run"].iter().any(|verb| takes(command.find_subcommand(verb).unwrap(), long))
        };
        let mut seen = std::collections::HashSet::new();
        for flag in FLAGS.iter().flat_map(|(flags, _)| flags.split_whitespace()) {
            assert!(seen.insert(flag), "{flag}");
            for value in ["0", "off", "q8_0"] {
                let line = advice_for("serve", &format!("{flag} {value}")).pop().expect(flag);
                let named = line.split([' ', ',', ';']).skip(1).filter_map(|word| word.strip_prefix("--"));
                named.for_each(|long| assert!(exists(long), "{line}"));
            }
        }
    }
}
