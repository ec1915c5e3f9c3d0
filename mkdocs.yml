site_name: aiordma
site_description: RDMA for Python's event loops
theme:
  name: material
  font: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Start:
      - tutorial.md
      - setup.md
      - hardware.md
      - troubleshooting.md
      - alternatives.md
  - Use:
      - connections.md
      - datagrams.md
      - memory.md
      - messages.md
      - rpc.md
      - tensors.md
      - gpu.md
      - rails.md
      - broadcast.md
      - services.md
      - sync.md
      - streams.md
      - dask.md
      - ray.md
      - pyverbs.md
      - failures.md
      - cli.md
  - Test:
      - testing.md
      - soft-device.md
      - lab.md
  - Inside:
      - architecture.md
      - completions.md
      - protocol.md
      - performance.md
      - developing.md
  - api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          # A built package: the compiled classes' docstrings are read from it.
          paths: [!ENV [BUILT_PACKAGE_PATH, .]]
          options:
            inherited_members: true
            show_bases: false
            show_root_heading: true
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            members_order: source
            filters: ["!^_"]
