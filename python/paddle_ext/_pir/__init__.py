"""What every pass needs to read and rewrite a PIR program.

To read: `graph` (ops, values and constants), `lists`, `facts` (what an op does), `views` and
`writes` (which values share memory), `reach` (where gradients come from), and `dataflow`
(a whole block as plain Python objects).
To rewrite: `edit` adds ops, and `erase` replaces and removes them.
`match` finds a formula and replaces it.
`guards` keeps Paddle from getting our in-place ops wrong, with `isolate`, `export` and `arguments`.

Paddle's PIR is touched only when a function is called, so this imports on Paddle 2.
"""

from .edit import clone, inserting_after, inserting_before
from .erase import current, erase_all, erase_unused, replace, settle
from .facts import has_backward
from .graph import *
from .partitioned import own_value, warn_if_partitioned
from .user_code import warn, where
