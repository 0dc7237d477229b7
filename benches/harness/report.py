"""Prints figures, and whether they meet their targets."""


def figure(what: str, value: float, unit: str = "") -> float:
    print(f"  {what:<58}{value:>10.2f} {unit}", flush=True)
    return value


def at_most(what: str, value: float, target: float) -> None:
    figure(what, value, f"(at most {target}: {'met' if value <= target else 'MISSED'})")


def at_least(what: str, value: float, target: float) -> None:
    figure(what, value, f"(at least {target}: {'met' if value >= target else 'MISSED'})")
