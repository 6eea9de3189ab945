"""The system calls, the copies, and what is done for every sample or message. The sources are in csrc/.

- Nothing here imports from the rest of loaderpool.
- Each class is whole: no Python class inherits from one, and none shows Python a private name.
- The contracts are in the .pyx files. The .pyi files have only the types.
"""

import os

from .sources import check

check(os.path.dirname(os.path.dirname(__path__[0])))
