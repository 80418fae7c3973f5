from .process import OWNER_VARIABLE as OWNER_VARIABLE  # MOVED
from .process import JobProcess as Lineage  # noqa: F401  # MOVED
from .process import Role as Role  # MOVED
from .process import random_id as random_id  # MOVED
