"""The one runner of users' coroutines, in both of its ways."""

import asyncio
import threading

import pytest

from tpu_grpo.system.time_limit import EventLoop


@pytest.mark.parametrize("in_background", [False, True])
def test_calls_share_a_loop_and_closing_cancels_what_they_left(in_background):
    loop, cancelled, tasks = EventLoop(in_background=in_background), threading.Event(), []

    async def linger():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async def call():
        tasks.append(asyncio.create_task(linger()))
        await asyncio.sleep(0)
        return asyncio.get_running_loop(), threading.current_thread()

    first, second = loop.resolve(call()), loop.resolve(call())
    assert first == second and (first[1] is threading.current_thread()) != in_background
    assert loop.resolve(3) == 3 and not cancelled.is_set()
    loop.close()
    assert cancelled.wait(60)


def test_in_the_background_it_takes_a_call_while_another_hangs():
    loop, hanging, released = EventLoop(in_background=True), threading.Event(), asyncio.Event()

    async def hang():
        hanging.set()
        await released.wait()

    async def release():
        released.set()

    thread = threading.Thread(target=loop.resolve, args=(hang(),), daemon=True)
    thread.start()
    assert hanging.wait(60)
    loop.resolve(release())
    thread.join(60)
    assert not thread.is_alive()
    loop.close()


def test_in_the_background_threads_outlast_a_call_since_a_client_may_be_bound_to_one():
    loop = EventLoop(in_background=True)
    threads = [loop.resolve(asyncio.to_thread(threading.current_thread)) for _ in range(50)]
    assert all(thread.is_alive() for thread in threads)
    loop.close()
