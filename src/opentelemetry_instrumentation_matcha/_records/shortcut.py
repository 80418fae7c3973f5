class Shortcut:  # MOVED: nothing uses it, and it goes with the last test that imports it
    take = None
