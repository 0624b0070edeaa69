"""The answer's side of a chat: learns a template's format, and makes the grammar and description of each answer."""

from kvrelay_worker.prompts.answers.answers import Answers
from kvrelay_worker.prompts.answers.learning import AnswerFormat, learn

__all__ = ["AnswerFormat", "Answers", "learn"]
