"""The grammar of arguments that are written one by one, each as a key and a value between markers."""

import json
from typing import Any

from kvrelay.v1.worker_pb2 import AnswerForm, KeyedArguments, Notation
from kvrelay_common.answer_forms import KEY_BLANK, trigger, value_enders
from kvrelay_common.json_schemas import Shape
from kvrelay_worker.prompts.answers.lark import ANY, either, quoted, without
from kvrelay_worker.prompts.answers.values import Values, exact_schema

# Keys that the schema does not name. They hold nothing that a form's marks could start with.
_OTHER_KEY = r"/[\w$@][\w.$@:\/ -]{0,127}/"


class Keyed:
    """Writes the rules for one tool's arguments. An empty expression means that no value is allowed."""

    def __init__(self, form: AnswerForm, values: Values) -> None:
        self._keyed, self._notation, self._values = form.keyed, form.notation, values
        self._lark, self._schema = values.lark, values.schema
        self._is_nested = form.notation.kind == Notation.KIND_NESTED
        # A nested value may start with a key or be text, so the lexer must follow both to the end of this marker.
        whole = self._is_nested and not self._lark.starts_with_token(self._keyed.first_key)
        self._first_key = quoted(self._keyed.first_key) if whole else self._lark.spelled(self._keyed.first_key)
        self._next_key = self._lark.spelled(self._keyed.next_key)

    def arguments(self) -> str:
        options = []
        for shape in self._spelled_out(self._schema.shapes(self._schema.root, "")):
            if shape["type"] == "object":
                some, may_be_empty = self._members(shape, "", closed=True)
                if some:
                    first, end = self._lark.spelled(self._keyed.first_key), self._lark.spelled(self._keyed.end)
                    options.append(f"{first} ({some}) {end}")
                if may_be_empty:
                    options.append(self._lark.spelled(self._keyed.empty))
        return either(options)

    def _spelled_out(self, shapes: list[Shape]) -> list[Shape]:
        """The same shapes, with constant arrays and objects described member by member."""
        spelled: list[Shape] = []
        for shape in shapes:
            is_compound = "enum" in shape and shape["type"] in ("array", "object")
            spelled += map(exact_schema, shape["enum"]) if is_compound else [shape]
        return spelled

    def _members(self, shape: Shape, path: str, *, closed: bool = False) -> tuple[str, bool]:
        def named(name: str, schema: Any) -> str:
            value = self._marked(name, schema, f"{path}.{name}")
            return value and f"{quoted(name)} {value}"

        def other(keys: str, schema: Any) -> str:
            value = self._marked(None, schema, f"{path}.*")
            return value and f"{self._lark.lexeme(f'{_OTHER_KEY} & {keys}')} {value}"

        return self._values.members(self._schema.members(shape, path, closed=closed), named, other, self._next_key)

    def _marked(self, key: str | None, schema: Any, path: str) -> str:
        """A value with its marks, from just after its key."""
        repeats_key = key is not None and any(KEY_BLANK in marks.after for marks in self._keyed.marks)
        filled = {KEY_BLANK: key} if repeats_key and key else {}

        def write(shapes: list[Shape]) -> str:
            return either([self._between(marks, shapes, path, filled) for marks in self._keyed.marks])

        return self._values.nested(json.dumps(["keyed", filled, schema]), schema, path, write)

    def _between(self, marks: KeyedArguments.Marks, shapes: list[Shape], path: str, filled: dict[str, str]) -> str:
        shapes = [shape for shape in shapes if shape["type"].replace("integer", "number") in marks.types]
        if not self._keyed.quotes_strings:
            shapes = [self._schema.ended_by(trigger(marks.after), shape, path) for shape in shapes]
        bare = [shape for shape in shapes if shape["type"] == "string" and not self._keyed.quotes_strings]
        inside = [
            shape for shape in self._spelled_out(shapes) if self._is_nested and shape["type"] in ("array", "object")
        ]
        notated = [s for s in shapes if s not in bare and not (self._is_nested and s["type"] in ("array", "object"))]
        before, after = self._lark.spelled(marks.before), self._lark.spelled(marks.after, filled)
        options = [f"{before} {inner} {after}" for shape in inside if (inner := self._inside(shape, path))]
        if self._is_nested and any(shape["type"] == "null" for shape in notated):
            options.append(f"{before} {after}")

        free = [shape for shape in notated if shape["type"] == "string" and self._schema.is_free_text(shape)]
        if free:  # Only a form that quotes its strings has them in its notation.
            options.append(f"{before} {self._loosely_quoted()} {after}")
            notated = [shape for shape in notated if shape not in free]

        texts = [self._schema.text(shape, path) for shape in bare]
        if any("enum" not in shape for shape in bare):
            # The lexer would never leave such text for a value in the notation, so the text must cover those too.
            texts += [self._as_text(shape, path, is_free=ANY in texts) for shape in notated]
            options.append(self._bare(marks, ANY if ANY in texts else either(texts), filled))
            return either(options)
        values = either([*(self._lark.lexeme(text) for text in texts), self._values.one_of(notated, path)])
        return either([*options, values and f"{before} {values} {after}"])

    def _loosely_quoted(self) -> str:
        """A string in which a quote needs no escape, unless what may follow a value comes next."""
        enders = "".join(rf"\x{{{ord(character):x}}}" for character in value_enders(self._keyed))
        return self._lark.lexeme(either([rf"/{q}([^{q}\\]|{q}*\\(?s:.)|{q}+[^{q}\\{enders}])*{q}+/" for q in "'\""]))

    def _as_text(self, shape: Shape, path: str, *, is_free: bool) -> str:
        """A lexeme's body for a value that is no string, where it shares its marks with a string."""
        if shape["type"] in ("boolean", "null") or ("enum" in shape and shape["type"] not in ("array", "object")):
            return self._values.one_of([shape], path)
        if not is_free:
            self._schema.loosen(path, "a union of a restricted string and other types")
        return ANY

    def _bare(self, marks: KeyedArguments.Marks, text: str, filled: dict[str, str]) -> str:
        """Text with no quotes and no escapes, between its marks. It ends where the closing mark first comes."""
        others = [other.before for other in self._keyed.marks if "string" in other.types and other != marks]
        shared = next((before for before in others if marks.before.startswith(before)), marks.before)
        lead = marks.after.partition(KEY_BLANK)[0]
        conditions = [text, *(f"~({quoted(b[len(shared) :])} {ANY})" for b in others if b.startswith(marks.before))]
        if self._is_nested or self._lark.starts_with_token(marks.after):
            conditions.append(without(trigger(lead) if self._is_nested else lead))
        body = f"{quoted(marks.before[len(shared) :])} ({' & '.join(conditions)})"
        return f"{self._lark.spelled(shared)} {self._lark.following(body, marks.after, filled, lead=lead)}"

    def _inside(self, shape: Shape, path: str) -> str:
        """An array's items or an object's members, written as keyed arguments are."""
        item_key = self._notation.item_key

        def item(schema: Any) -> str:
            value = self._marked(item_key, schema, f"{path}[]")
            return value and self._lark.rule(f"{quoted(item_key)} {value}")

        is_array = shape["type"] == "array"
        some, may_be_empty = self._values.items(shape, item, self._next_key) if is_array else self._members(shape, path)
        return either([some and f"{self._first_key} ({some})", '""' if may_be_empty else ""])
