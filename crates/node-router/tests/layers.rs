//! No module of the router imports one above it.

use std::fs;
use std::path::{Path, PathBuf};

/// From the bottom up.
const ROUTER: &str = "config snapshot tasks sysctl platform netlink install controller_client flows shaping shortcut \
    enforce network tunnel_probe rdma lane recorder runtime inspect rollout node_api preflight uninstall daemon";
const LANE: &str = "random rules syn redirects doorbell_rule keeper_client client server state handle namespace audit keepalive probe \
    session peer_api listener pod_stream pod_api setup prober report teardown";

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

/// The names that follow `prefix`, alone or in braces.
fn imports(text: &str, prefix: &str) -> Vec<String> {
    let names = |rest: &str| {
        let list =
            rest.strip_prefix('{').map_or(rest.split([',', ';']).next(), |list| list.split(';').next());
        let first_word = |item: &str| {
            item.trim().split(|it: char| !it.is_alphanumeric() && it != '_').next().map(Into::into)
        };
        Vec::<String>::from_iter(list.unwrap().split(',').filter_map(first_word))
    };
    text.split(prefix).skip(1).flat_map(names).collect()
}

fn assert_layered(folder: &str, prefix: &str, layers: &str, exempt: &[&str]) {
    let (folder, layers) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join(folder), Vec::from_iter(layers.split_whitespace()));
    for entry in fs::read_dir(&folder).unwrap() {
        let name = entry.unwrap().path().file_stem().unwrap().to_string_lossy().into_owned();
        assert!(layers.contains(&&*name) || exempt.contains(&&*name), "{name} has no layer");
    }
    let mut seen = 0;
    for (index, layer) in layers.iter().enumerate() {
        for file in sources(&folder.join(layer)) {
            let text = fs::read_to_string(&file).unwrap();
            let is_top =
                [folder.join(layer).with_extension("rs"), folder.join(layer).join("mod.rs")].contains(&file);
            let siblings = imports(&text, if is_top { "super::" } else { "super::super::" });
            for import in imports(&text, prefix).into_iter().chain(siblings) {
                assert!(!layers[index + 1..].contains(&&*import), "{} imports {import}", file.display());
                seen += usize::from(layers[..index].contains(&&*import));
            }
        }
    }
    assert!(seen > layers.len(), "the imports were not understood");
}

#[test]
fn each_module_imports_only_those_below_it() {
    assert_layered("src", "crate::", ROUTER, &["lib", "main"]);
    assert_layered("src/lane", "crate::lane::", LANE, &["mod", "tests"]);
}
