import weakref

from zht.clock import Clock


def test_cancelled_timers_do_not_keep_their_owners_and_the_others_run_in_order():
    clock, ran, callbacks = Clock(0.0), [], weakref.WeakSet()
    for number in range(1000):

        def callback(number=number):
            ran.append(number)

        callbacks.add(callback)
        (timer := clock.timer(callback)).set(3600 - number)
        if number % 100:
            timer.cancel()
    assert len(callbacks) < 100
    clock.advance(3600)
    assert ran == list(range(900, -1, -100))
