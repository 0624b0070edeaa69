"""kvrelay chat, with piped input and at a terminal."""

import os
import pty
import re
import signal
import subprocess
import sys

TEMPLATE_TOKENS = 20


def command(pair, *flags):
    return [sys.executable, "-m", "kvrelay_cli", "chat", "--grpc", pair.coordinator.address, "--seed", "1", *flags]


def piped(pair, data, *flags):
    return subprocess.run(command(pair, "--max-tokens", "8", *flags), input=data, capture_output=True, timeout=60)


def prompt_lengths(errors):
    return [int(count) for count in re.findall(rb"prompt +(\d+) tokens", errors)]


def test_each_line_is_a_turn_that_sees_the_earlier_ones(pair):
    script = "one\n\ntwo\\\nlines\n/trace\n/undo\n/retry\n/trace\n/clear\n//a\n/trace\n/exit\nunread"
    result = piped(pair, script.replace("\n", "\r\n").encode("utf-16"))

    def ask(*messages):
        return pair.client.generate(messages=messages, seed=1, max_tokens=8)

    first = ask(one := {"role": "user", "content": "one"})
    second = ask(one, first.choices[0].message, {"role": "user", "content": "two\nlines"})
    last = ask({"role": "user", "content": "/a"})
    assert result.returncode == 0, result.stderr
    assert result.stdout.decode() == "".join(answer.text + "\n" for answer in (first, second, first, last))
    assert prompt_lengths(result.stderr) == [answer.trace.prompt_tokens for answer in (second, first, last)]


def test_an_overlong_conversation_says_what_to_do(pair):
    result = piped(pair, b"a" * 3000 + b"\n" + b"b" * 3000 + b"\n")
    assert result.returncode == 1
    assert re.search(rb"the conversation is too long: .*4096.*/clear", result.stderr)


def test_ctrl_c_stops_the_answer_and_not_the_chat(pair):
    pair.decode.faults.hold("slow", 0.5)
    keyboard, terminal = pty.openpty()
    arguments = command(pair, "--temperature", "0", "--max-tokens", "30")
    with subprocess.Popen(arguments, stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as chat:
        try:
            os.write(keyboard, b"one\n")
            assert chat.stdout.read(1)
            chat.send_signal(signal.SIGINT)
            pair.coordinator.wait_idle()
            pair.decode.faults.heal()
            os.write(keyboard, b"again\n/trace\n/exit\n")
            errors = chat.communicate(timeout=60)[1]
        finally:
            chat.kill()
            os.close(keyboard)
            os.close(terminal)
    assert (chat.returncode, prompt_lengths(errors)) == (0, [TEMPLATE_TOKENS + len("again")])
    assert b"[stopped" in errors
