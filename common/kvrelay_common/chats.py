"""Finds the images in a chat, in the order that both servers count them, and says what stands for an unusable one."""

from collections.abc import Iterator
from typing import NamedTuple

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb

NO_PROJECTOR = "cannot be read by this model"


def is_image(part: pb.ContentPart) -> bool:
    return part.WhichOneof("kind") in ("image", "image_url")


class ImagePart(NamedTuple):
    # The request field that holds it.
    field: str
    part: pb.ContentPart
    in_tool_result: bool

    def reject(self, problem: str) -> None:
        """Deals with an image that cannot be used. `problem` goes on from "the image".

        In a tool's result it becomes a line of text: an agent sends its history again with every turn, so an error
        would end its conversation for good. Anywhere else it is an error.
        """
        if not self.in_tool_result:
            raise InvalidRequestError(f"{self.field}: the image {problem}", field=self.field) from None
        self.part.text = left_out(problem)


def left_out(problem: str) -> str:
    return f"[An image was left out: it {problem}.]"


def images_in(prompt: pb.Prompt) -> list[ImagePart]:
    return [
        ImagePart(f"messages[{index}].content[{number}]", part, message.role == "tool")
        for index, message in enumerate(prompt.chat.messages)
        for number, part in enumerate(message.parts)
        if is_image(part)
    ]


def image_parts(prompt: pb.Prompt) -> Iterator[tuple[str, pb.ContentPart]]:
    """The prompt's images, each with the name of its field."""
    return ((image.field, image.part) for image in images_in(prompt))
