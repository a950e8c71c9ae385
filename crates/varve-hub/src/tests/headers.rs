use varve_gguf::{Metadata, TensorInfo, Writer};
use varve_quant::Format;

use super::mock_hub::{Answer, Files, MockHub};

const WEIGHT_BYTES: usize = 4 << 20;

/// Shard `number` of two, with one tensor. The first has 400 KB of metadata.
fn shard(number: u16) -> (String, Vec<u8>) {
    let mut metadata = Metadata::default();
    metadata.set("tokens", vec!["ab"; if number == 0 { 40_000 } else { 1 }]);
    metadata.set("split.no", number);
    metadata.set("split.count", 2u16);
    let tensor =
        TensorInfo { name: format!("t{number}"), shape: vec![WEIGHT_BYTES / 4], format: Format::F32 };
    let mut writer = Writer::new(Vec::new(), &metadata, &[tensor]).unwrap();
    writer.write(&vec![1; WEIGHT_BYTES]).unwrap();
    (format!("tiny-0000{}-of-00002.gguf", number + 1), writer.finish().unwrap())
}

#[test]
fn an_outline_takes_only_the_start_of_each_shard() {
    for script in [vec![], vec![Answer::Cut(9), Answer::Status(429), Answer::Correct, Answer::IgnoreRange]] {
        let hub = MockHub::start(Files::from([0, 1].map(shard)), script);
        let gguf = hub.client().outline(&"owner/tiny".parse().unwrap()).unwrap();
        assert_eq!(gguf.metadata().get::<Vec<&str>>("tokens").unwrap().len(), 40_000);
        assert_eq!(["t0", "t1"].map(|name| gguf.tensor(name).unwrap().data.len()), [WEIGHT_BYTES; 2]);
        let mut ends: Vec<_> = hub.seen().into_iter().map(|seen| seen.range.end).collect();
        ends.dedup();
        assert_eq!(ends, [256 << 10, 1 << 20, 256 << 10]);
    }
}

#[test]
fn a_file_that_is_no_model_is_named() {
    let (_, whole) = shard(0);
    for (bytes, cause) in [(&b"<html>"[..], "web page"), (&whole[..300_000], "truncated")] {
        let hub = MockHub::start(Files::from([("tiny.gguf".into(), bytes.to_vec())]), Vec::new());
        let error = hub.client().outline(&"owner/tiny".parse().unwrap()).unwrap_err().to_string();
        assert!(error.contains("tiny.gguf") && error.contains(cause), "{error}");
    }
}
