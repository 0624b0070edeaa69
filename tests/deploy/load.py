"""Keeps clients busy from a host, and holds every answer against an unsplit run."""

import contextlib
import functools
import pickle
import subprocess
import sys
import threading

import psutil

from deploy import clients
from kvrelay_chaos import tiny_models
from kvrelay_chaos.rig import wait_until
from support import TOLERANCE, drift_from, text_tokens, unsplit_logprobs

# With it, a chat's tokens are known without asking the cluster.
TEMPLATE = "{{ bos_token }}{{ messages[0].content }}"


def prompt_of(index):
    return [tiny_models.BOS, *text_tokens(clients.text_of(index))]


@functools.cache
def _reference(model, index, tokens):
    return unsplit_logprobs(model, prompt_of(index), list(tokens))


class Load:
    def __init__(self, count):
        self._count, self.results, self._first_token = count, [], threading.Event()

    def read(self, pipe):
        with contextlib.suppress(EOFError):
            while True:
                if event := pickle.load(pipe):
                    self.results.append(event)
                else:
                    self._first_token.set()

    def answers(self, since=0):
        """With their clients' indexes. Fails if any request has."""
        results = self.results[since:]
        assert not [result for _, result in results if isinstance(result, str)]
        return results

    def interrupt(self, fault):
        """Brings the fault about just after a first token, and again if no answer was under way after all."""
        since = len(self.results)
        for _ in range(5):
            self.wait_for_handoffs()
            self._first_token.clear()
            assert self._first_token.wait(60)
            fault()
            if any(answer.trace.replayed or answer.trace.moves for _, answer in self.answers(since)):
                return
        raise AssertionError("no answer had to go on elsewhere")

    def wait_for_all(self, what, check=lambda index, answer: True):
        """Until each client has such an answer, to a request that it sent after this call."""
        since = len(self.results)

        def has_one(index):
            own = [answer for client, answer in self.answers(since) if client == index]
            return any(check(index, answer) for answer in own[1:])

        wait_until(lambda: all(map(has_one, range(self._count))), what, 60)

    def wait_for_handoffs(self):
        def handed_off(index, answer):
            trace, n_tokens = answer.trace, len(prompt_of(index))
            return (trace.route, trace.prefill_evaluated, trace.decode_evaluated) == ("remote", n_tokens, 0)

        self.wait_for_all("a handoff for every client", handed_off)


@contextlib.contextmanager
def load(host, folder, model, *targets):
    """The arguments are those of clients.py. Leaving fails if a request did, or an answer is wrong."""
    command, under_way = host.command([sys.executable, "-P", clients.__file__, folder, *targets]), Load(len(targets))
    with subprocess.Popen(command, env={}, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        reader = threading.Thread(target=under_way.read, args=(process.stdout,))
        reader.start()
        try:
            yield under_way
        except BaseException:
            for child in psutil.Process(process.pid).children():
                child.kill()
            raise
        finally:
            process.stdin.close()
            reader.join()
    assert process.returncode == 0
    assert {index for index, _ in under_way.answers()} == set(range(len(targets)))
    for index, answer in under_way.answers():
        assert len(answer.tokens) == clients.length_of(index)
        assert drift_from(_reference(model, index, tuple(answer.tokens)), answer) < TOLERANCE
