"""Finds the images in a chat, in the order that both servers count them."""

from collections.abc import Iterator

from kvrelay.v1 import inference_pb2 as pb


def is_image(part: pb.ContentPart) -> bool:
    return part.WhichOneof("kind") in ("image", "image_url")


def image_parts(prompt: pb.Prompt) -> Iterator[tuple[str, pb.ContentPart]]:
    """Each with the name of its field."""
    for index, message in enumerate(prompt.chat.messages):
        for number, part in enumerate(message.parts):
            if is_image(part):
                yield f"messages[{index}].content[{number}]", part
