from .timing import totals_by as totals_by  # MOVED
