site_name: raysim
strict: true
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__
not_in_nav: /source/
validation:
  omitted_files: warn
  unrecognized_links: warn
  absolute_links: warn
  anchors: warn
hooks: [docs/site_hooks.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: null
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: index.md
  - Start: [first-experiment.md, port-a-script.md, come-from-flower-or-pfl.md, run-a-flower-strategy.md]
  - Run: [run-an-experiment.md, read-results.md, stop-and-resume.md, speed-up-a-run.md, use-a-cluster.md]
  - Use data: [load-data.md, load-a-table.md, use-datasets.md, augment-images.md, split-data.md]
  - Use models: [choose-a-model.md, bring-your-model.md, fine-tune.md]
  - Use tasks: [choose-a-task.md, segment-images.md, predict-survival.md, tag-and-generate-text.md]
  - Use methods: [choose-a-method.md, use-modern-recipes.md, run-a-baseline.md, write-a-method.md, write-a-round.md, write-a-part.md]
  - Change the shape: [add-edge-servers.md, train-by-gossip.md, split-a-model.md, train-vertically.md, change-the-data.md, compare-shapes.md]
  - Model the world: [compress-updates.md, attack-and-defend.md, simulate-devices.md, add-privacy.md, invert-updates.md]
  - Compare: [tune-a-method.md, compare-methods.md, compare-sites.md]
  - See what was measured: [results.md, performance.md]
  - Look up: [reference.md, api.md, interfaces.md, architecture.md]
