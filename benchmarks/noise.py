"""How often `matcha diff` says that two runs differ when only their step-to-step noise does."""

from harness import header, row
from support.noise import FALSE_ALARM_LIMITS, share_that_stands_out

if __name__ == "__main__":
    header("Records", "Steps in each", "Correlation of neighbouring steps", "False alarms")
    for case in FALSE_ALARM_LIMITS:
        row(*map(str, case), f"{share_that_stands_out(*case, trials=1000):.1%}")
