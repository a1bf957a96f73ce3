"""Rules for a client that names hosts and no ports, and would take what it can get."""

from firecell._network.rules import Rule, Target


def rules_within(pattern: str, permitted: list[Rule], private: set[Target]) -> list[str]:
    """All that the operator permits of the hosts that `pattern` matches. A private one opens only by its own name."""
    texts = [str(target) for target in sorted(private) if target.host == pattern]
    for rule in permitted:
        if rule.includes(pattern):
            texts += Rule(pattern, rule.ports).texts()
        elif Rule(pattern, None).includes(rule.pattern) and rule.only_target not in private:
            texts += rule.texts()
    return list(dict.fromkeys(texts))
