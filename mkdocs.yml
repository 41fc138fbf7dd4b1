# Zensical's configuration. Build with scripts/site, which stages the pages in docs_dir first.
site_name: jbatch
site_description: Fixed-shape batches of graphs and sequences for JAX
docs_dir: build/docs
strict: true
use_directory_urls: false # So that the site also works without a server.
validation:
  invalid_links: true
  invalid_link_anchors: true

theme:
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_", "!^columns$", "^__(call|getitem)__$"]
            group_by_category: false
            inherited_members: true
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_toc_entry: false
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - concepts.md
      - training.md
  - Tasks:
      - molecules.md
      - potentials.md
      - graph-transformers.md
      - large-graph.md
      - language-models.md
      - devices.md
      - serving.md
      - recipes.md
  - Topics:
      - graphs.md
      - sequences.md
      - streams.md
      - tables.md
      - stores.md
      - budgets.md
      - padding.md
  - Migrating:
      - from-jraph.md
      - from-torch.md
      - from-programl.md
  - Notebooks:
      - notebooks/quick_start.md
      - notebooks/many_devices.md
      - notebooks/forces.md
      - notebooks/graph_transformer.md
      - notebooks/large_graph.md
      - notebooks/sequences.md
      - notebooks/from_pyg.md
  - Reference:
      - api.md
      - reference/jbatch.md
      - reference/extend.md
      - reference/nn.md
      - reference/models.md
      - reference/datasets.md
      - reference/torch.md
      - reference/programl.md
      - formats.md
  - Project:
      - benchmarks.md
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
