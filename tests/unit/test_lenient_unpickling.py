"""The unpickler that goes on after a failure gives back just the variables that hold nothing broken."""

import io
import pickle
import random

import pytest

from firecell_guest._carry.lenient import LenientUnpickler, Unloadable


class Node:
    """It loads its attributes by BUILD."""


class FailsToBeMade:
    def __reduce__(self):
        return int, ("x",)


class FailsToBeFilled(Node):
    def __setstate__(self, state):
        raise ValueError("no state")


def set_state(node, state):
    vars(node).update(state)


class HasSetter(Node):
    def __reduce__(self):
        return HasSetter, (), vars(self), None, None, set_state


def parts_of(value):
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else getattr(value, "parts", [])


def reached_from(value):
    found, waiting = {}, [value]
    while waiting:
        if id(one := waiting.pop()) not in found:
            found[id(one)] = one
            waiting += parts_of(one)
    return list(found.values())


def shape(value):
    places = {id(one): place for place, one in enumerate(reached_from(value))}
    return [(type(one), [places[id(part)] for part in parts_of(one)]) for one in reached_from(value)]


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_with_shared_objects_and_cycles(seed):
    luck = random.Random(seed)
    for _ in range(60):
        kinds = luck.choices([list, dict, Node, HasSetter, FailsToBeMade, FailsToBeFilled], [5, 5, 5, 5, 1, 1], k=12)
        objects = [kind() for kind in kinds]
        objects += [tuple(luck.choices(objects, k=size)) for size in (1, 2, 3, 4)]
        for one in objects:
            parts = luck.choices(objects, k=luck.choice([0, 0, 1, 1, 2]))
            if isinstance(one, list):
                one += parts
            elif isinstance(one, dict):
                one.update(enumerate(parts))
            elif isinstance(one, Node):
                one.parts = parts
        variables = luck.sample(objects, 8)
        pickler = pickle.Pickler(stream := io.BytesIO(), protocol=5)
        for variable in variables:
            pickler.dump(variable)
        unpickler = LenientUnpickler(io.BytesIO(stream.getvalue()))
        for variable in variables:
            if any(isinstance(one, FailsToBeMade | FailsToBeFilled) for one in reached_from(variable)):
                with pytest.raises(Unloadable, match="ValueError"):
                    unpickler.load()
            else:
                assert shape(unpickler.load()) == shape(variable)
