//! What the released version's routers said, as kept in `tests/released`, means the same to this version.

use hostlane_model::reason::Reason;
use hostlane_model::report::{Check, Connection, Explanation, NodeStatus, PodStatus};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

fn fixture(name: &str) -> String {
    std::fs::read_to_string(format!("{}/../../tests/released/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn assert_reads<T: Serialize + DeserializeOwned>(name: &str) {
    let printed: Value = serde_json::from_str(&fixture(&format!("cli/{name}.json"))).unwrap();
    let items = printed["items"].as_array().map_or(std::slice::from_ref(&printed), Vec::as_slice);
    assert!(!items.is_empty());
    for item in items {
        let again = serde_json::to_value(T::deserialize(item).unwrap()).unwrap();
        item.as_object()
            .unwrap()
            .iter()
            .for_each(|(field, value)| assert_eq!(again[field], *value, "{name}: {field}"));
    }
}

#[test]
fn every_answer_is_read_and_printed_again_unchanged() {
    assert_reads::<NodeStatus>("status");
    assert_reads::<Check>("check");
    assert_reads::<PodStatus>("pods");
    assert_reads::<Connection>("connections");
    assert_reads::<Explanation>("explain-allowed");
    assert_reads::<Explanation>("explain-denied");
}

#[test]
fn every_reason_keeps_its_label() {
    let labels = fixture("reasons.txt");
    assert_eq!(
        labels.lines().map(|label| Reason::from_label(label).label()).collect::<Vec<_>>(),
        Vec::from_iter(labels.lines())
    );
}
