# The manual's site, which Zensical builds: `make docs`.
site_name: paddle_ext
site_description: Transformer training on PaddlePaddle in less time and memory
site_dir: build/site

theme:
  font: false # so that a page loads nothing from another host
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
