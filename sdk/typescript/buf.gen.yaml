version: v2
clean: true
inputs:
  - directory: ../../proto
    paths:
      - ../../proto/kvrelay/v1/inference.proto
plugins:
  - local: protoc-gen-es
    out: src/gen
    opt:
      - target=ts
      - import_extension=js
