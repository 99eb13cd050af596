from matrix.planning.ordering import critical_start_orders, largest_first, serial_order


def test_equal_tasks_keep_their_order():
    assert largest_first([1, 5, 1, 5]) == [1, 3, 0, 2]


def test_a_short_task_goes_first_if_a_long_path_waits_for_it():
    assert critical_start_orders([[], [3], [], []], [5, 9, 2, 1]) == [3, 2, 4, 1]


def test_a_task_starts_after_its_parents_whatever_its_start_order():
    assert serial_order([[2], [], [], []], [1, 4, 3, 2]) == [3, 2, 0, 1]
