//! From what the user types to files.

use crate::repository::choose_files;
use crate::{Name, catalogue};

#[test]
fn the_catalogue_is_pinned_and_found_by_either_name() {
    let listed = |text: &str| match text.to_uppercase().parse().unwrap() {
        Name::Listed(entry) => entry,
        other => panic!("{other} is not in the catalogue"),
    };
    for entry in catalogue() {
        assert_eq!(listed(&entry.name).name, entry.name);
        assert!(entry.mtp.iter().chain(&entry.mmproj).all(|extra| listed(extra).is_extra));
        if !entry.is_extra {
            let quant = entry.quant.as_ref().map_or(String::new(), |quant| format!(":{quant}"));
            assert_eq!(listed(&format!("{}{quant}", entry.repository)).name, entry.name);
            assert_eq!(entry.revision.len(), 40);
            assert!(entry.files.iter().all(|file| file.sha256.as_ref().unwrap().len() == 64));
        }
    }
}

#[test]
fn a_path_is_no_name() {
    for text in ["granit", "../model", "./a/b", "/a", "a/b/c", "a/b:", "a b/c", r"C:\models"] {
        assert!(text.parse::<Name>().unwrap_err().to_string().contains("granite"), "{text}");
    }
}

#[test]
fn a_quant_is_a_whole_word_of_one_files_name() {
    let shards = ["big/m-UD-Q4_K_XL-00001-of-00002.gguf", "big/m-UD-Q4_K_XL-00002-of-00002.gguf"];
    let paths = [
        shards[1],
        "m.Q4_K_M.gguf",
        "m-IQ4_K_M.gguf",
        "mmproj-F16.gguf",
        "m-F16.gguf",
        "../m-Q2_K.gguf",
        shards[0],
    ];
    let choose = |quant| choose_files(&paths, quant, None);
    assert_eq!(choose(Some("q4_k_xl")).unwrap(), shards);
    assert_eq!(choose(Some("UD-Q4_K_XL")).unwrap(), shards);
    assert_eq!(choose(Some("F16")).unwrap(), ["m-F16.gguf"]);
    assert_eq!(choose(None).unwrap(), ["m.Q4_K_M.gguf"]);
    for quant in ["Q4_K", "Q2_K", "m"] {
        assert!(choose(Some(quant)).unwrap_err().contains("m-UD-Q4_K_XL, m-F16"), "{quant}");
    }
    assert_eq!(choose_files(&paths[3..5], None, None).unwrap(), ["m-F16.gguf"]);
    assert_eq!(choose_files(&["model.safetensors"], None, Some("llama")).unwrap(), ["model.safetensors"]);
    assert!(choose_files(&["model.safetensors"], None, Some("gemma3")).unwrap_err().contains("no GGUF"));
}

#[test]
fn a_quant_is_found_in_the_names_that_people_publish() {
    let cases = [
        ("Q8_0", "m_q8_0.gguf", "m_q4_k_m.gguf"),
        ("Q4_K", "m_q4_k_imat.gguf", "m_q4_k_m.gguf"),
        ("Q8_0", "Q8_0/m.gguf", "Q4_K_M/m.gguf"),
        ("Q8_0", "all/m-Q8_0.gguf", "Q8_0/m.gguf"),
        ("Q8_0", "My Model (Q8_0).GGUF", "._My Model (Q8_0).GGUF"),
        ("模型-Q8_0", "模型-Q8_0.gguf", "m-Q8_0.gguf"),
        ("m-Q8_0.gguf", "m-Q8_0.gguf", "big-m-Q8_0.gguf"),
        ("b-m", "b/m.gguf", "a/m.gguf"),
        ("mmproj-F16", "mmproj-F16.gguf", "m-F16.gguf"),
    ];
    for (quant, wanted, other) in cases {
        assert_eq!(choose_files(&[other, wanted], Some(quant), None).unwrap(), [wanted]);
    }
    assert_eq!(
        choose_files(&["m.gguf", "._m.gguf", "m.imatrix.gguf", r"..\x.gguf"], None, None).unwrap(),
        ["m.gguf"]
    );
    assert!(choose_files(&["m-00001-of-00002.gguf"], None, None).unwrap_err().contains("has 2 shards"));
}

#[test]
fn an_address_on_the_hub_is_a_name() {
    let qwen = "https://huggingface.co/unsloth/Qwen3.6-35B-A3B-MTP-GGUF";
    for (text, expected) in [
        ("hf.co/o/r", "o/r"),
        ("hf.co/o/r:latest", "o/r"),
        ("HuggingFace.co/o/r:Q8_0", "o/r:Q8_0"),
        ("https://huggingface.co/o/r/tree/main/", "o/r"),
        ("https://huggingface.co/o/r/tree/main/Q8_0", "o/r:Q8_0"),
        ("https://huggingface.co/o/r?show_file_info=m.Q8_0.gguf", "o/r:m.Q8_0"),
        (
            "https://me:SECRET@hf.co/o/r/resolve/main/Q8_0/m%2B-00002-of-00002.gguf?download=true",
            "o/r:Q8_0-m+",
        ),
        (&format!("{qwen}/blob/main/Qwen3.6-35B-A3B-Q8_0.gguf"), "qwen3.6-q8"),
        (&format!("{qwen}/blob/main/mmproj-F16.gguf"), "qwen3.6-mmproj"),
        (&format!("{qwen}:UD-Q4_K_XL"), "qwen3.6"),
    ] {
        assert_eq!(text.parse::<Name>().unwrap().to_string(), expected);
    }
    assert_eq!(
        choose_files(&["Q4_0/m+.gguf", "Q8_0/m+.gguf"], Some("Q8_0-m+"), None).unwrap(),
        ["Q8_0/m+.gguf"]
    );
    for (text, cause) in [
        ("https://me:SECRET@hf.co/o/r/blob/old/m.gguf", "only from the branch main"),
        ("hf.co/o/r/blob/main/README.md", "no GGUF"),
        ("hf.co/o", "neither a model nor a GGUF"),
        ("https://hf.co.test/o/r", "the catalogue has no model"),
    ] {
        let error = text.parse::<Name>().unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains("SECRET"), "{error}");
    }
}

#[test]
fn a_repository_has_a_usual_vision_encoder_and_draft_head() {
    let files = [
        "m-MTP-Q4_K_M.gguf",
        "mmproj-BF16.gguf",
        "mmproj-F16.gguf",
        "MTP/mtp-BF16.gguf",
        "MTP/mtp-Q8_0.gguf",
    ];
    assert_eq!(choose_files(&files, Some("mmproj"), None).unwrap(), ["mmproj-F16.gguf"]);
    assert_eq!(choose_files(&files, Some("mtp"), None).unwrap(), ["MTP/mtp-Q8_0.gguf"]);
    assert!(choose_files(&files[..3], Some("mtp"), None).unwrap_err().contains("no draft head"));
}
