//! Enforces the module structure of `zk-curator` and `zk-curator-recipes` by parsing their sources.
//! Doc comments are ignored.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};

// In each `*_LAYERS` list, a module may import only the modules with a lower index.
const FRAMEWORK_LAYERS: &[&str] = &[
    "types",
    "error",
    "lock_name",
    "path",
    "acl",
    "clock",
    "thread_pool",
    "threads",
    "gzip",
    "exit",
    "retry_policy",
    "driver",
    "session",
    "connection",
    "ops",
    "client",
];
const SESSION_LAYERS: &[&str] = &[
    "context",
    "status",
    "lease",
    "tasks",
    "requests",
    "watches",
    "nodes",
    "cleanup",
    "parts",
    "handle",
    "event_loop",
];
const RECIPE_LAYERS: &[&str] = &[
    "common",
    "lock_queue",
    "guard",
    "replicated",
    "locks",
    "election",
    "counters",
    "barriers",
];
const LOCK_QUEUE_LAYERS: &[&str] = &[
    "loss",
    "contender",
    "contender_map",
    "order",
    "listing",
    "message",
    "event",
    "queue",
    "dispatcher",
    "enqueue",
];

/// The framework's modules that may reference `zookeeper_client`.
const CLIENT_IMPORTERS: &[&str] = &["driver", "types"];

type PathSegments = Vec<String>;

#[derive(Default)]
struct Module {
    file_path: String,
    /// The path that each imported name refers to.
    imports: BTreeMap<String, PathSegments>,
    /// Every path in the module's code, as written.
    references: Vec<PathSegments>,
    /// The type of each inherent `impl` block, as written.
    implemented_types: Vec<PathSegments>,
}

/// The target of a path: an item that `module` defines, or else `module` itself.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ResolvedPath {
    module: PathSegments,
    item: Option<String>,
}

#[derive(Default)]
struct Crate {
    modules: BTreeMap<PathSegments, Module>,
}

impl Crate {
    fn from_directory(source_directory: &str) -> Self {
        let source_root = Path::new(env!("CARGO_MANIFEST_DIR")).join(source_directory);
        let mut parsed_crate = Self::default();
        let mut pending_paths = vec![source_root.clone()];
        while let Some(path) = pending_paths.pop() {
            if path.is_dir() {
                pending_paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                let file_path = path.strip_prefix(&source_root).unwrap().to_str().unwrap();
                parsed_crate.add_file(file_path, &std::fs::read_to_string(&path).unwrap());
            }
        }
        parsed_crate
    }

    fn from_sources(sources: &[(&str, &str)]) -> Self {
        let mut parsed_crate = Self::default();
        for (file_path, source) in sources {
            parsed_crate.add_file(file_path, source);
        }
        parsed_crate
    }

    fn add_file(&mut self, file_path: &str, source: &str) {
        let segments = file_path.trim_end_matches(".rs").split(['/', '\\']);
        let mut collector = ReferenceCollector {
            parsed_crate: self,
            file_path,
            module_path: segments
                .filter(|segment| !["lib", "mod"].contains(segment))
                .map(String::from)
                .collect(),
        };
        collector.ensure_current_module();
        collector.visit_file(&syn::parse_file(source).unwrap());
    }

    /// Resolves `path`, as written in `origin_module`, through imports and re-exports. Returns
    /// `None` if `path` starts with another crate or with an item of `origin_module`.
    fn resolve_path(&self, origin_module: &[String], path: &[String]) -> Option<ResolvedPath> {
        let mut module = origin_module.to_vec();
        for (index, segment) in path.iter().enumerate() {
            let child_module = [&module[..], std::slice::from_ref(segment)].concat();
            let remaining_segments = &path[index + 1..];
            let import = self.modules.get(&module)?.imports.get(segment);
            match (segment.as_str(), import) {
                ("crate", _) => module.clear(),
                ("super", _) => drop(module.pop()),
                ("self", _) => {}
                // A function and a module can have the same name.
                _ if self.modules.contains_key(&child_module)
                    && (import.is_none() || !remaining_segments.is_empty()) =>
                {
                    module = child_module
                }
                (_, Some(import)) if import[0] != *segment => {
                    let target = self.resolve_path(&module, &[import, remaining_segments].concat());
                    // A re-export of another crate's item belongs to the re-exporting module.
                    return target.or(Some(ResolvedPath { module, item: None }));
                }
                (_, Some(_)) => return Some(ResolvedPath { module, item: None }),
                _ if index == 0 => return None,
                _ => {
                    return Some(ResolvedPath {
                        module,
                        item: Some(segment.clone()),
                    });
                }
            }
        }
        Some(ResolvedPath { module, item: None })
    }

    /// Returns the violations of the order `layers` among the children of `parent_module`, or of
    /// the crate root if `parent_module` is empty. The file of `parent_module` is the last layer,
    /// so that file may import every child.
    fn find_layer_violations(&self, parent_module: &[&str], layers: &[&str]) -> BTreeSet<String> {
        let parent_module: PathSegments = parent_module.iter().copied().map(String::from).collect();
        let is_in_parent_file = |path: &PathSegments| {
            self.modules[path].file_path == self.modules[&parent_module].file_path
        };
        let find_layer_index = |path: &PathSegments| match path.strip_prefix(&parent_module[..])? {
            _ if is_in_parent_file(path) => Some(layers.len()),
            relative_path => layers.iter().position(|layer| *layer == relative_path[0]),
        };
        let mut violations = BTreeSet::new();
        for (path, module) in self
            .modules
            .iter()
            .filter(|(path, _)| path.starts_with(&parent_module))
        {
            let Some(layer_index) = find_layer_index(path) else {
                violations.insert(format!("{} is in no layer", module.file_path));
                continue;
            };
            for reference in &module.references {
                if let Some(target) = self.resolve_path(path, reference)
                    && (target.item.is_some() || !is_in_parent_file(&target.module))
                    && find_layer_index(&target.module) > Some(layer_index)
                {
                    violations.insert(format!(
                        "{} uses {} from {}",
                        module.file_path,
                        reference.join("::"),
                        self.modules[&target.module].file_path
                    ));
                }
            }
        }
        violations
    }

    fn find_client_importers(&self, allowed_modules: &[&str]) -> BTreeSet<String> {
        let is_allowed_module = |path: &PathSegments| {
            path.first()
                .is_some_and(|name| allowed_modules.contains(&name.as_str()))
        };
        let references_client_crate = |module: &Module| {
            module
                .references
                .iter()
                .any(|reference| reference[0] == "zookeeper_client")
        };
        self.modules
            .iter()
            .filter(|(path, module)| !is_allowed_module(path) && references_client_crate(module))
            .map(|(_, module)| format!("{} names zookeeper_client", module.file_path))
            .collect()
    }

    fn find_split_impls(&self) -> BTreeSet<String> {
        let mut files_by_type = BTreeMap::<ResolvedPath, BTreeSet<&str>>::new();
        for (path, module) in &self.modules {
            for type_path in &module.implemented_types {
                let target = self
                    .resolve_path(path, type_path)
                    .unwrap_or_else(|| ResolvedPath {
                        module: path.clone(),
                        item: type_path.last().cloned(),
                    });
                files_by_type
                    .entry(target)
                    .or_default()
                    .insert(&module.file_path);
            }
        }
        files_by_type
            .into_iter()
            .filter(|(_, files)| files.len() > 1)
            .map(|(target, files)| {
                format!(
                    "{} has impl blocks in {files:?}",
                    target.item.unwrap_or_default()
                )
            })
            .collect()
    }
}

/// Records one file's imports, paths and `impl` blocks.
struct ReferenceCollector<'a> {
    parsed_crate: &'a mut Crate,
    file_path: &'a str,
    module_path: PathSegments,
}

impl ReferenceCollector<'_> {
    fn ensure_current_module(&mut self) -> &mut Module {
        let create_module = || Module {
            file_path: self.file_path.into(),
            ..Module::default()
        };
        self.parsed_crate
            .modules
            .entry(self.module_path.clone())
            .or_insert_with(create_module)
    }

    fn collect_use_tree(&mut self, mut path: PathSegments, tree: &syn::UseTree) {
        let (name, alias) = match tree {
            syn::UseTree::Path(branch) => {
                path.push(branch.ident.to_string());
                return self.collect_use_tree(path, &branch.tree);
            }
            syn::UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|tree| self.collect_use_tree(path.clone(), tree));
            }
            syn::UseTree::Glob(_) => return self.ensure_current_module().references.push(path),
            syn::UseTree::Name(leaf) => (&leaf.ident, None),
            syn::UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        if name != "self" {
            path.push(name.to_string());
        }
        let module = self.ensure_current_module();
        module.imports.insert(
            alias.unwrap_or_else(|| path[path.len() - 1].clone()),
            path.clone(),
        );
        module.references.push(path);
    }

    /// Records the paths in `tokens`, because `syn` does not parse a macro's arguments or body.
    fn collect_macro_paths(&mut self, tokens: TokenStream) {
        let mut paths: Vec<PathSegments> = Vec::new();
        let mut colon_count = 0;
        for token in tokens {
            match (&token, paths.last_mut()) {
                (TokenTree::Punct(punct), _) if punct.as_char() == ':' => {
                    colon_count += 1;
                    continue;
                }
                (TokenTree::Ident(ident), Some(path)) if colon_count == 2 => {
                    path.push(ident.to_string())
                }
                (TokenTree::Ident(ident), _) => paths.push(vec![ident.to_string()]),
                (TokenTree::Group(group), _) => self.collect_macro_paths(group.stream()),
                _ => {}
            }
            colon_count = 0;
        }
        paths.retain(|path| path.len() > 1);
        self.ensure_current_module().references.extend(paths);
    }
}

fn collect_segments(path: &syn::Path) -> PathSegments {
    path.segments
        .iter()
        .map(|segment| segment.ident.to_string())
        .collect()
}

impl Visit<'_> for ReferenceCollector<'_> {
    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        if item.content.is_some() {
            self.module_path.push(item.ident.to_string());
            self.ensure_current_module();
            visit::visit_item_mod(self, item);
            self.module_path.pop();
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.collect_use_tree(Vec::new(), &item.tree);
    }

    fn visit_item_impl(&mut self, item: &syn::ItemImpl) {
        if let (None, syn::Type::Path(self_type)) = (&item.trait_, &*item.self_ty) {
            self.ensure_current_module()
                .implemented_types
                .push(collect_segments(&self_type.path));
        }
        visit::visit_item_impl(self, item);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        // A path of one segment is a local name, or is imported by a `use` that is recorded.
        if path.segments.len() > 1 {
            self.ensure_current_module()
                .references
                .push(collect_segments(path));
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, invocation: &syn::Macro) {
        self.visit_path(&invocation.path);
        self.collect_macro_paths(invocation.tokens.clone());
    }

    /// Skips the path in `pub(in path)`, which imports nothing.
    fn visit_vis_restricted(&mut self, _: &syn::VisRestricted) {}
}

#[track_caller]
fn assert_violations(actual_violations: BTreeSet<String>, expected_violations: &[&str]) {
    assert_eq!(
        Vec::from_iter(actual_violations).join("\n"),
        expected_violations.join("\n")
    );
}

#[test]
fn framework_imports_follow_layer_order() {
    let framework = Crate::from_directory("src");
    assert_violations(framework.find_layer_violations(&[], FRAMEWORK_LAYERS), &[]);
    assert_violations(
        framework.find_layer_violations(&["session"], SESSION_LAYERS),
        &[],
    );
}

#[test]
fn recipe_imports_follow_layer_order() {
    let recipes = Crate::from_directory("recipes/src");
    assert_violations(recipes.find_layer_violations(&[], RECIPE_LAYERS), &[]);
    assert_violations(
        recipes.find_layer_violations(&["lock_queue"], LOCK_QUEUE_LAYERS),
        &[],
    );
}

#[test]
fn zookeeper_client_references_occur_only_in_driver_and_types() {
    assert_violations(
        Crate::from_directory("recipes/src").find_client_importers(&[]),
        &[],
    );
    assert_violations(
        Crate::from_directory("src").find_client_importers(CLIENT_IMPORTERS),
        &[],
    );
}

#[test]
fn framework_types_have_impl_blocks_in_one_file() {
    assert_violations(Crate::from_directory("src").find_split_impls(), &[]);
}

#[test]
fn recipe_types_have_impl_blocks_in_one_file() {
    assert_violations(Crate::from_directory("recipes/src").find_split_impls(), &[]);
}

#[test]
fn layer_check_finds_each_kind_of_reference() {
    let sample_crate = Crate::from_sources(&[
        (
            "lib.rs",
            "pub use high::Item; pub mod facade { pub use crate::high::Item as Alias; }",
        ),
        ("high/mod.rs", "pub use self::inner::Item; use crate::low;"),
        ("high/inner.rs", "pub struct Item;"),
        (
            "low/mod.rs",
            "/// [`crate::Item`]\npub(in crate::high) struct Documented;",
        ),
        ("low/a.rs", "use crate::{Item, low};"),
        ("low/b.rs", "fn run(_: super::super::high::Item) {}"),
        (
            "low/c.rs",
            "use crate::facade; fn run() { select! { _ = facade::Alias::new() } }",
        ),
        ("unlisted.rs", ""),
    ]);
    assert_violations(
        sample_crate.find_layer_violations(&[], &["low", "high"]),
        &[
            "low/a.rs uses crate::Item from high/inner.rs",
            "low/b.rs uses super::super::high::Item from high/inner.rs",
            "low/c.rs uses facade::Alias::new from high/inner.rs",
            "unlisted.rs is in no layer",
        ],
    );
}

#[test]
fn client_check_finds_imports_and_paths() {
    let sample_crate = Crate::from_sources(&[
        ("a.rs", "use zookeeper_client as zk;"),
        ("b.rs", "fn run(_: zookeeper_client::Stat) {}"),
        ("c.rs", "//! `zookeeper_client::Stat`"),
        ("driver/mod.rs", "use zookeeper_client::Client;"),
    ]);
    assert_violations(
        sample_crate.find_client_importers(CLIENT_IMPORTERS),
        &["a.rs names zookeeper_client", "b.rs names zookeeper_client"],
    );
}

#[test]
fn impl_check_distinguishes_types_with_same_name() {
    let sample_crate = Crate::from_sources(&[
        ("lib.rs", "pub use a::Item;"),
        ("a.rs", "pub struct Item; impl Item {} impl Item {}"),
        ("b.rs", "use crate::Item as Alias; impl Alias {}"),
        (
            "c.rs",
            "struct Item; impl Item {} impl Clone for crate::Item {}",
        ),
    ]);
    assert_violations(
        sample_crate.find_split_impls(),
        &[r#"Item has impl blocks in {"a.rs", "b.rs"}"#],
    );
}
