"""Seeds, and the generators that loading draws from: the global ones, `rng()`, and those that a dataset owns.

- What a seed gives is a promise. So the numbers in `seeds.py`, and what `walk.py` finds, never change.
- A generator's state is read as plain data that `==` can compare, and reading it draws nothing.
"""

from . import generators
from .generators import preserved, rng
from .owned_generators import OwnedGenerators, as_generator, digest_of_state
from .seeds import SHUFFLE, KeyedSeeds, Seeder, Seeds
