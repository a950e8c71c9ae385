use std::ffi::{OsStr, OsString};
use std::fs;

use anyhow::Result;

use super::offers::Offer;
use super::{document, find_arg, read};

/// The flags that a file stands for, with `@` for its folder.
fn flags(saved: impl AsRef<[u8]>) -> Result<String> {
    let folder = tempfile::tempdir()?;
    let command = crate::command();
    let path = folder.path().join("settings");
    let serve = command.find_subcommand("serve").unwrap();
    fs::write(&path, saved)?;
    let settings = read(&path, serve)?;
    // Some tests are about files that name no model.
    let offer = settings.offers(&[], &[])?.into_iter().next();
    let mut words: Vec<OsString> = offer.iter().map(|offer| offer.model.clone().into()).collect();
    for setting in offer.map_or(settings.common, |offer| offer.settings) {
        words.extend(setting.to_word(find_arg(serve, &setting.flag).unwrap())?);
    }
    let with_marker = |word: OsString| word.to_str().unwrap().replace(folder.path().to_str().unwrap(), "@");
    let mut words: Vec<String> = words.into_iter().map(with_marker).collect();
    words.sort();
    Ok(words.join(" ").replace('\\', "/"))
}

#[test]
fn a_file_as_people_save_it_equals_a_clean_one() {
    let clean =
        "model = 'my models/m.gguf'\nmax-context = '128k'\ngpu = [0, 1]\nport = 81\napi-key = ['Aa', 'b']\n";
    let expected = "--api-key=Aa,b --gpu=0,1 --max-context=128k --port=81 @/my models/m.gguf";
    assert_eq!(flags(clean).unwrap(), expected);
    assert_eq!(flags(format!("version = 1\n{clean}")).unwrap(), expected);
    let untidy = "\u{feff}Model = \"./my models/m.gguf\"\r\nMAX_CONTEXT = \"128K\"\r\nGpus = \"0, 1\"\r\nport = \" 81\"\r\n\
                  api_key = 'Aa, b'\r\nno_api_key = 'No'\r\n";
    assert_eq!(flags(untidy).unwrap(), expected);
    assert_eq!(
        flags(untidy.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap(),
        expected
    );
}

#[test]
fn a_number_where_text_belongs_keeps_its_spelling() {
    let toml = "model = 1.50\nmodel-name = 3.10\napi-key = [1e5, 0x10, 'a']\nmax-context = 32_768";
    assert_eq!(flags(toml).unwrap(), "--api-key=1e5,0x10,a --max-context=32768 --model-name=3.10 @/1.50");
    let json = r#"{"model_name": 3.10, "args": ["--native", "m", "--api-key", 1e5]}"#;
    assert_eq!(flags(json).unwrap(), "--api-key=1e5 --model-name=3.10 @/m");
}

#[test]
fn the_file_that_the_first_release_wrote_opens_whole() {
    let expected = "--api-key=506c765885e06cbe9b28732b26c1d144 --gpu=auto --host=0.0.0.0 --max-context=128k \
                    --mmproj=flash-next-mmproj --mtp=flash-next-mtp --port=8080 iq2_xs";
    assert_eq!(flags(include_bytes!("../../../../tests/data/home-0.1.0/config.toml")).unwrap(), expected);
}

#[test]
fn a_model_is_a_name_or_a_path() {
    let home = std::env::home_dir().unwrap().join("m.gguf").to_str().unwrap().replace('\\', "/");
    for (value, expected) in
        [("granite", "granite"), ("a/b:Q8_0", "a/b:Q8_0"), ("a/b.gguf", "@/a/b.gguf"), ("~/m.gguf", &home)]
    {
        assert_eq!(flags(format!("model = '{value}'")).unwrap(), expected);
    }
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let cases = [
        ("max-contxt = 1", "line 2: max-contxt: there is no such setting; did you mean max-context?"),
        ("threads = 'many'", "line 2: threads: \"many\" is no valid value: expected a whole number"),
        ("vram-limit-mib = '12K'", "line 2: vram-limit-mib"),
        ("max-context = '32,768'", "line 2: max-context"),
        ("pcie-frac = '0,5'", "line 2: pcie-frac"),
        ("no-api-key = 'perhaps'", "expected true or false"),
        ("rope-scaling = 'linear'", "expected one of yarn, none"),
        ("version = 2\nnew-key = 1", "line 2: version: this varve reads version 1, not 2"),
        ("PORT = 2", "is set twice"),
        (r#"model = "C:\temp\new.gguf""#, "line 2: model: the value holds a control character"),
        ("api-key = ''", "line 2: api-key: an API key cannot be empty"),
        ("api-key = []", "an API key cannot be empty"),
        ("api-key = ['a', ' ']", "an API key cannot be empty"),
        ("api-key = false", "expected text in quotes"),
        ("model = iq2_xs", "text needs quotes"),
        ("host = 0.0.0.0", "text needs quotes"),
        ("host = 'http://me:SECRET@0.0.0.0:81'", "\"http://0.0.0.0:81\" is no valid value"),
        ("gpu = 0, 1", "line 2: "),
        ("[gpu]\nfirst = 1", "line 2: gpu: expected text"),
    ];
    for (line, cause) in cases {
        let error = format!("{:#}", flags(format!("port = 1\n{line}\n")).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn stratas_keys_and_flags_become_varves() {
    let file = r#"{"exe": "engine/strata", "cwd": "work", "port": "8081", "parallel": 2, "api_key": ["k1", "K2"],
        "gpu": "2, 3", "layer_split": [24], "idle_unload_s": 0, "host": null, "other_tool": {},
        "reasoning_budget_tokens": 0, "vision": {"MMPROJ": "v.gguf", "gpu": true},
        "args": ["--pack", "p", "--native", "m.gguf", "--prefill", "auto:32768", "--pool-workers", 6, "--batch", "4",
                 "--no-prefill-borrow", "--mtp-window", "-1", "--mtp", "mtp/rt", "--max-context=64k"]}"#;
    let expected = "--api-key=k1,K2 --batch=2 --gpu=2,3 --layer-split=24 --max-context=64k --mmproj=@/work/v.gguf \
                    --port=8081 --prefill=auto --threads=6 @/work/m.gguf";
    assert_eq!(flags(file).unwrap(), expected);
}

#[test]
fn stratas_split_chooses_the_gpus() {
    let cases = [
        ("", r#""--layer-split", "24,36""#, "--gpu=0,1,2 "),
        ("", r#""--layer-split", "24", "--split-device", "0""#, "--gpu=0,0 "),
        ("", r#""--gpus", "3,2", "--layer-split", "24""#, "--gpu=3,2 "),
        (r#""gpu": [4, 5, 6],"#, r#""--layer-split", "auto", "--split-device", "2""#, "--gpu=4,6 "),
    ];
    for (keys, split, gpus) in cases {
        let flags = flags(format!(r#"{{{keys} "args": ["--native", "m", {split}]}}"#)).unwrap();
        assert!(flags.starts_with(gpus), "{flags}");
    }
}

#[test]
fn stratas_rope_scaling_is_kept_where_varve_has_it() {
    let cases = [
        (r#""yarn", "--rope-scale", 2, "--yarn-beta-fast", 32"#, "--rope-scale=2 --rope-scaling=yarn @/m"),
        (r#""yarn""#, "@/m"),
        (r#""linear", "--rope-scale", 1.0"#, "--rope-scale=1.0 --rope-scaling=none @/m"),
    ];
    for (rope, expected) in cases {
        assert_eq!(
            flags(format!(r#"{{"args": ["--native", "m", "--rope-scaling", {rope}]}}"#)).unwrap(),
            expected
        );
    }
}

#[test]
fn a_mistake_in_stratas_file_is_named() {
    let cases = [
        (r#""args": ["--native", "m", "--expert-cach", "9"]"#, "did you mean expert-cache?"),
        (r#""args": ["--native", "m", "--spec"]"#, "line 2: args: --spec needs a value"),
        (r#""args": ["--native", "my", "model"]"#, "\"model\" follows no flag"),
        (
            r#""args": ["--native", "m", "--rope-scaling", "linear"]"#,
            "--rope-scaling: \"linear\" is no valid",
        ),
        (r#""args": ["--native", "m", "--rope-scaling=Linear", "--rope-scale=2"]"#, "one of yarn, none"),
        (r#""args": ["--native", "m", "--rope-scale", 2]"#, "add --rope-scaling yarn"),
        (r#""args": ["--native", "m", "--yarn-attn-factor", 2]"#, "--yarn-attn-factor 2 (varve has 1)"),
        (r#""args": ["--native", "m"], "api_key": """#, "an API key cannot be empty"),
        (r#""args": ["--pack", "p"]"#, "no --native"),
        (r#""port": 1, "port": 2"#, "set twice"),
        (r#""port": 1,"#, "line 2"),
    ];
    for (keys, cause) in cases {
        let error = format!("{:#}", flags(format!("{{\n{keys}}}")).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_json_file_is_never_judged_as_toml() {
    let error = document::keys("s.JSON".as_ref(), "// mine\n{}").err().unwrap();
    assert_eq!(error.to_string(), "s.JSON: expected value at line 1 column 1");
}

/// Each model that a file offers beside the `typed` and the `pulled` ones, with its name and its settings.
fn offers(saved: &str, typed: &[&str], pulled: &[&str]) -> Result<Vec<String>> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("settings");
    fs::write(&path, saved)?;
    let settings = read(&path, crate::command().find_subcommand("serve").unwrap())?;
    let [typed, pulled] = [typed, pulled].map(|models| models.iter().map(Into::into).collect::<Vec<_>>());
    let describe = |offer: Offer| {
        let model = offer.model.strip_prefix(&folder).unwrap_or(&offer.model).display().to_string();
        let settings = offer.settings.iter().map(|setting| format!("{}={}", setting.flag, setting.value));
        [model].into_iter().chain(offer.name).chain(settings).collect::<Vec<_>>().join(" ")
    };
    Ok(settings.offers(&typed, &pulled)?.into_iter().map(describe).collect())
}

#[test]
fn a_models_table_goes_before_the_common_settings() {
    let file = "model = 'iq2_xs'\nmtp = 'flash-next-mtp'\nkv = 'int8'\n\
                [models.'QWEN3.6']\nkv = 'fp16'\ntop-p = 0.5\n[models.Fast]\nmodel = 'm.gguf'\n[models.small]\nmodel = 'granite'";
    let first = "iq2_xs mtp=flash-next-mtp kv=int8";
    let others = ["QWEN3.6 kv=fp16 top-p=0.5", "m.gguf Fast kv=int8", "granite small kv=int8"];
    assert_eq!(offers(file, &[], &[]).unwrap(), [&[first], &others[..]].concat());
    let pulled = ["coder", "granite", "iq2_xs", "qwen3.6"];
    assert_eq!(
        offers(file, &[], &pulled).unwrap(),
        [&[first], &others[..], &["coder mtp=flash-next-mtp kv=int8"]].concat()
    );
    assert_eq!(offers(file, &["iq2_xs", "fast"], &[]).unwrap(), [first, others[1]]);
    assert_eq!(offers("model = ['a,b.gguf', 'granite']", &[], &[]).unwrap(), ["a,b.gguf", "granite"]);
}

#[test]
fn a_listed_draft_head_or_vision_encoder_goes_to_every_model_that_it_belongs_to() {
    let file = "model = 'iq2_xs'\nmtp = 'flash-next-mtp'\nmmproj = 'flash-next-mmproj'\n\
                [models.blind]\nmodel = 'q2_0'\nmmproj = ''";
    assert_eq!(
        offers(file, &[], &["coder", "qwen3.6", "a/b:Q8_0"]).unwrap()[1..],
        [
            "q2_0 blind mtp=flash-next-mtp mmproj=",
            "coder mtp=flash-next-mtp mmproj=flash-next-mmproj",
            "qwen3.6",
            "a/b:Q8_0"
        ]
    );
    assert_eq!(offers("model = ['iq2_xs', 'coder']\nmtp = 'head.gguf'", &[], &[]).unwrap()[1], "coder");

    let command = crate::command();
    let serve = command.find_subcommand("serve").unwrap();
    let typed = serve.clone().get_matches_from(["serve", "iq2_xs", "--mtp", "flash-next-mtp"]);
    let words = ["coder", "granite"].map(|model| {
        let offer = Offer { model: model.into(), name: None, settings: Vec::new() };
        crate::arguments::words_for(serve, &typed, &offer, false).unwrap().join(OsStr::new(" "))
    });
    assert_eq!(words, ["--mtp=flash-next-mtp -- coder", "-- granite"]);
}

#[test]
fn a_mistake_in_a_models_table_is_named_with_its_line() {
    for (file, cause) in [
        ("[models.granite]\nport = 1", "line 2: port: this holds for all models"),
        ("[models.granite]\n\ntop-q = 1", "line 3: top-q: there is no such setting"),
        ("[models.qwen3.6]\nkv = 'int8'", "needs quotes, as in [models.\"qwen3.6\"]"),
        ("models = ['a', 'b']", "line 1: models: expected a table for each model"),
        ("[models]\ngranite = 1", "line 2: granite: expected a table of settings"),
        ("[models.a]\nmodel = ['b', 'c']", "line 2: model: a table is for one model"),
    ] {
        let error = format!("{:#}", offers(file, &[], &[]).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn stratas_sampling_becomes_flags() {
    let sampling =
        r#"{"temperature": 0.6, "top_k": 20.0, "repetition_penalty": 1.1, "min_p": null, "seed": 7}"#;
    let flags = flags(format!(r#"{{"args": ["--native", "m"], "sampling": {sampling}}}"#)).unwrap();
    assert_eq!(flags, "--repeat-penalty=1.1 --temperature=0.6 --top-k=20 @/m");
}
