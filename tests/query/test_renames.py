from histostore.detect.renames import renames


def test_functions_of_one_name_are_paired_by_their_modules():
    moved = {f"{app}.tasks.clean_up": f"shop.{app}.tasks.clean_up" for app in ("mail", "orders")}
    assert renames(moved, moved.values()) == moved


def test_one_new_class_does_not_excuse_two_that_stopped():
    stopped = ["billing.tasks.sync", "orders.tasks.sync"]
    assert renames(stopped, ["orders.jobs.sync"]) == {"orders.tasks.sync": "orders.jobs.sync"}


def test_a_new_class_that_has_stopped_is_not_its_own_successor():
    assert renames(["a.sync"], ["a.sync"]) == {}
