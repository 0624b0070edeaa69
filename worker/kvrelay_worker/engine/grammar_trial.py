"""Compiles a large grammar in a process of its own first.

llguidance recurses along chains of rules or references, so a long one overflows the stack and ends the process. Nor
can a slow compilation be interrupted. Both take a large grammar, so a small one is spared the cost of a process.
"""

import functools
import resource
import signal
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

from kvrelay_worker.errors import EngineError

_SMALL_CHARS = 4096
_CPU_LIMIT_S = 5
# Well below the stack of a worker's threads, so that what passes here is safe there.
_STACK_BYTES = 2 * 1024 * 1024


def problem(grammar: str) -> str:
    """Why it is not safe to compile the grammar; empty if it is, be it valid or not."""
    return _trial(grammar) if len(grammar) > _SMALL_CHARS else ""


# An agent sends the same tools with every request.
@functools.lru_cache(maxsize=32)
def _trial(grammar: str) -> str:
    trial = subprocess.run([sys.executable, "-P", __file__], input=grammar.encode(), capture_output=True, check=False)
    match -trial.returncode:
        case 0:
            return ""
        case signal.SIGXCPU:
            return f"compiling it takes more than {_CPU_LIMIT_S} s"
        case signal.SIGSEGV | signal.SIGBUS | signal.SIGABRT | signal.SIGILL:
            return "its rules or references form too long a chain"
    raise EngineError(f"a grammar's trial ended with {trial.returncode}: {trial.stderr.decode(errors='replace')}")


def _compile(grammar: str) -> None:
    # Without a tokenizer, so that a token which bytes lack does not end the compilation early.
    if not LLMatcher.validate_grammar(grammar):
        LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_LIMIT_S, _CPU_LIMIT_S + 1))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=(sys.stdin.buffer.read().decode(),)).start()
