"""Reads SentencePiece's tokenizer.model, a protobuf message.

The few fields needed are declared here: the sentencepiece package's processor tells neither the algorithm nor the
space prefix, and its generated code refuses any protobuf runtime but the newest.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

BPE = 2

_SCHEMA = """
name: "sentencepiece.proto"
message_type {
  name: "Piece"
  field { name: "text" number: 1 type: TYPE_STRING }
  field { name: "score" number: 2 type: TYPE_FLOAT }
  field { name: "kind" number: 3 type: TYPE_INT32 default_value: "1" }
}
message_type { name: "Trainer" field { name: "algorithm" number: 3 type: TYPE_INT32 default_value: "1" } }
message_type { name: "Normalizer" field { name: "space_prefix" number: 3 type: TYPE_BOOL default_value: "true" } }
message_type {
  name: "Model"
  field { name: "pieces" number: 1 type: TYPE_MESSAGE type_name: ".Piece" label: LABEL_REPEATED }
  field { name: "trainer" number: 2 type: TYPE_MESSAGE type_name: ".Trainer" }
  field { name: "normalizer" number: 3 type: TYPE_MESSAGE type_name: ".Normalizer" }
}
"""


def parse(data: bytes) -> Any:
    """Reads the file's bytes. Raises protobuf's DecodeError."""
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model")).FromString(data)
