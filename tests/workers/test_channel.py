"""A channel's reader is never held up by a sender that stops, dies or floods it."""

import os
import signal
import threading

import pytest
from multiprocess.connection import Pipe

from mapper_workers.channel import Channel

LARGE = bytes(range(256)) * 40_000
"""Far more than a socket holds."""
SENDER = """
    import sys
    from multiprocess.connection import Connection
    from mapper_workers.channel import Channel
    channel = Channel(Connection(int(sys.argv[1])))
    channel.send("first")
    channel.send(bytes(range(256)) * 40_000)
"""


def read_until(channel, count):
    messages = []
    while len(messages) < count and not channel.at_end:
        channel.connection.poll(1)
        messages += channel.drain()
    return messages


@pytest.mark.timeout(60)
@pytest.mark.parametrize("ending", [signal.SIGCONT, signal.SIGKILL])
def test_half_a_message_holds_nobody_up_and_is_never_taken_for_whole(scripts, ending):
    ours, theirs = Pipe()
    sender = scripts.start(scripts.write("send.py", SENDER), theirs.fileno(), pass_fds=[theirs.fileno()])
    theirs.close()
    channel = Channel(ours)
    assert channel.receive() == "first"
    assert ours.poll(30)
    sender.send_signal(signal.SIGSTOP)
    os.waitpid(sender.pid, os.WUNTRACED)
    assert (channel.drain(), channel.drain(), channel.at_end) == ([], [], False)
    sender.send_signal(ending)
    assert read_until(channel, 1) == ([LARGE] if ending == signal.SIGCONT else [])


def test_messages_from_several_threads_do_not_mix():
    reader, writer = map(Channel, Pipe())
    threads = [threading.Thread(target=writer.send, args=((number, LARGE),)) for number in range(4)]
    for thread in threads:
        thread.start()
    assert sorted(read_until(reader, 4)) == [(number, LARGE) for number in range(4)]


def test_hanging_up_is_seen_while_a_copy_is_open_and_leaves_the_way_back():
    first, second = map(Channel, Pipe())
    copy = os.dup(first.connection.fileno())
    first.hang_up()
    with pytest.raises(EOFError):
        second.receive()
    second.send("last words")
    assert first.receive() == "last words"
    os.close(copy)
