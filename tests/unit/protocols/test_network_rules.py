"""Hosts, addresses, policies and settings, as pure functions. Nothing here opens a socket."""

import base64
import json
from ipaddress import ip_address
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firecell import InvalidRequest, Network, NetworkNotPermitted
from firecell._config import Config, load_config
from firecell._config.network import NetworkConfig
from firecell._config.upstreams import matches, parse_path, parse_pattern
from firecell._egress.addresses import AddressScope, scope_of
from firecell._egress.errors import EgressRefused
from firecell._egress.policy import EgressPolicy, OperatorPolicy
from firecell._egress.proxy import forward_ports
from firecell._egress.scrubbing import Scrubber, encodings_of, scrub
from firecell._models.network_rules import address_of, parse_rule, parse_target


def policy_of(*allow, **settings):
    return EgressPolicy(
        Network(allow=list(allow)), OperatorPolicy(Config(network=NetworkConfig(**settings))), "default"
    )


def reaches(policy, text, resolved="9.9.9.9"):
    target = parse_target(text)
    try:
        policy.check_target(target)
        policy.check_address(target, address_of(target.host) or ip_address(resolved))
    except EgressRefused:
        return False
    return True


@pytest.mark.parametrize(
    ("scope", "addresses"),
    [
        (
            AddressScope.PUBLIC,
            "9.9.9.9 172.32.0.1 100.128.0.1 223.255.255.255 2620:fe::fe ::ffff:9.9.9.9 64:ff9b::9.9.9.9",
        ),
        (AddressScope.PRIVATE, "0.0.0.0 0.1.2.3 127.8.8.8 10.0.0.1 172.31.255.255 192.168.1.1 100.64.0.1 192.0.0.192"),
        (
            AddressScope.PRIVATE,
            "198.19.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 fc00::1 fec0::1 ff02::1 2001:db8::1",
        ),
        (AddressScope.PRIVATE, "::ffff:127.0.0.1 ::127.0.0.1 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::9.9.9.9"),
        (AddressScope.PRIVATE, "2002:7f00:1:: 2001:0:4136:e378:8000:63bf:80ff:fffe"),
        (AddressScope.LINK_LOCAL, "169.254.169.254 ::ffff:169.254.0.1 64:ff9b::169.254.0.1 fe80::1 168.63.129.16"),
    ],
)
def test_the_scope_of_addresses(scope, addresses):
    assert {one: scope_of(ip_address(one)) for one in addresses.split()} == dict.fromkeys(addresses.split(), scope)


@given(st.ip_addresses(v=4))
def test_an_address_has_one_scope_in_each_of_its_forms_and_is_never_more_public_than_python_says(address):
    assert {scope_of(ip_address(f"{prefix}{address}")) for prefix in ("::ffff:", "64:ff9b::")} == {scope_of(address)}
    assert scope_of(address) is not AddressScope.PUBLIC or address.is_global


@pytest.mark.parametrize(
    ("text", "spelled"),
    [
        ("ExAmple.COM.:443", "example.com:443"),
        ("straße.de:80", "xn--strae-oqa.de:80"),
        ("[0:0::FFFF:7f00:1]:80", "127.0.0.1:80"),
        ("[2620:00FE:0::fe]:80", "[2620:fe::fe]:80"),
        ("\uff11\uff12\uff17\u30020\u30020\u30021:80", "127.0.0.1:80"),
    ],
)
def test_a_host_has_one_spelling(text, spelled):
    assert str(parse_target(text)) == spelled


def test_odd_forms_are_no_rules():
    numbers = "2130706433 0x7f000001 0x7f.1 0177.0.0.1 127.1 127.0.0.01 1.2.3.4.5 256.0.0.1 a.0x \uff10x7f.1"
    names = "a..b a.. .a -a.b a*.b *a.b a.*.b *.*.b *.1.2.3.4 *. u@a.b a/b http://a %61.b a\\b ::1 [::1%lo] [1.2.3.4]"
    ports = "a: a:0 a:65536 a:080 a:+80 a:8_0 a:80:80 a:\u0668"
    for text in [*f"{numbers} {names} {ports}".split(), "", "a b", "a\n", "a:80\n", "a\0", "a" * 64, "a." * 127 + "a"]:
        with pytest.raises(ValueError, match=r"."):
            parse_rule(text)


@pytest.mark.parametrize(
    ("rule", "reached", "refused"),
    [
        ("a.test", "a.test:80 a.test:443 A.TEST.:443", "a.test:22 b.a.test:80 aa.test:80 a.test.b.test:80"),
        ("*.a.test", "b.a.test:443 c.b.a.test:80", "a.test:443 ba.test:443 b.a.test:8443"),
        ("a.test:22", "a.test:22", "a.test:443"),
        ("a.test:*", "a.test:1 a.test:65535", "b.test:80"),
        ("*", "a.test:443 9.9.9.9:80", "a.test:25 127.0.0.1:80 [::1]:80 0.0.0.0:80 169.254.169.254:80"),
    ],
)
def test_what_a_rule_opens(rule, reached, refused):
    assert [one for one in f"{reached} {refused}".split() if reaches(policy_of(rule), one)] == reached.split()


@pytest.mark.parametrize(
    ("allow", "private", "asked", "resolved", "is_reached"),
    [
        ("10.0.0.5:80", "10.0.0.5:80", "10.0.0.5:80", None, True),
        ("10.0.0.5:80", "10.0.0.5:80", "[::ffff:10.0.0.5]:80", None, True),
        ("10.0.0.5:80", "10.0.0.5:81", "10.0.0.5:80", None, False),
        ("10.0.0.5 10.0.0.5:* *:80", "10.0.0.5:80", "10.0.0.5:80", None, False),
        ("db.test:80", "db.test:80", "db.test:80", "10.0.0.5", True),
        ("db.test:80", "db.test:80", "db.test:80", "169.254.169.254", False),
        ("db.test:80", "10.0.0.5:80", "db.test:80", "10.0.0.5", False),
        ("db.test:80 10.0.0.5:80", "10.0.0.5:80", "db.test:80", "10.0.0.5", True),
        ("*.test:80", "db.test:80", "db.test:80", "10.0.0.5", False),
        ("10.0.0.5:80", "10.0.0.5:80", "db.test:80", "10.0.0.5", False),
    ],
)
def test_a_private_address_needs_both_the_policy_and_the_operator(allow, private, asked, resolved, is_reached):
    assert reaches(policy_of(*allow.split(), allow_private=(private,)), asked, resolved) is is_reached


def test_the_operators_settings_bound_a_policy_when_it_is_set_and_when_it_is_used():
    settings = {"permit": ("*.a.test", "b.test:80", "b.test:443"), "private_ranges": ("9.9.8.0/24",)}
    permits = OperatorPolicy(Config(network=NetworkConfig(**settings)))
    permits.check(Network(allow=["c.a.test:443", "*.c.a.test", "b.test"]), "default")
    for rule in ("a.test", "*.test", "*", "c.a.test:*", "b.test:22", "10.0.0.5:80", "localhost:80"):
        with pytest.raises(NetworkNotPermitted, match="operator"):
            permits.check(Network(allow=[rule]), "default")
    with pytest.raises(NetworkNotPermitted, match=r"network\.permit"):
        permits.check(Network(forwards={"db": "b.test:5432"}), "default")
    older = policy_of("*", **settings)
    assert [reaches(older, "b.test:80"), reaches(older, "c.test:80")] == [True, False]
    assert not reaches(older, "b.test:80", resolved="9.9.8.1")


_HOSTS = ["a.test", "b.a.test", "b.test", "10.0.0.5"]
_PATTERNS = [*_HOSTS, "*", "*.test", "*.a.test"]
_RULES = st.lists(st.sampled_from([host + port for host in _PATTERNS for port in ("", ":80", ":22", ":*")]), max_size=4)


@given(_RULES, _RULES)
def test_a_policy_that_passes_for_narrower_reaches_no_more(first, second):
    def policy(allow):
        return policy_of(*allow, allow_private=("10.0.0.5:80", "b.test:22"))

    def reach(allow):
        places = [(f"{host}:{port}", at) for host in _HOSTS for port in (22, 80, 443) for at in ("9.9.9.9", "10.0.0.5")]
        return {place for place in places if reaches(policy(allow), *place)}

    assert reach(policy(first).intersection(Network(allow=second)).allow) <= reach(first) & reach(second)
    assert policy(first).intersection(Network(allow=first)) == Network(allow=first)
    try:
        policy(first).check_includes(Network(allow=second), "the first")
    except NetworkNotPermitted:
        return
    assert reach(second) <= reach(first)


def test_forwards_whose_names_collide_get_ports_of_their_own():
    names = {f"db{number}": "a.test:1" for number in range(500)}
    assert len(set(forward_ports(Network(forwards=names)).values())) == len(names)


@pytest.mark.parametrize(
    ("pattern", "matched", "others"),
    [
        ("/a", "/a /%61", "/a/ /a/b /ab /A /"),
        ("/a/*/c", "/a/b/c /a/%C3%A9/c", "/a/c /a/b/b/c /a/b/c/"),
        ("/a/*", "/a/b", "/a/ /a"),
        ("/a/**", "/a /a/ /a/b/c", "/ab /"),
    ],
)
def test_path_patterns(pattern, matched, others):
    paths = f"{matched} {others}".split()
    assert [one for one in paths if matches(parse_pattern(pattern), parse_path(one))] == matched.split()


_SECRET = 'sk-live/A+b"<9 z'
_AROUND = st.binary(max_size=40)


@given(_AROUND, _AROUND, st.lists(st.integers(0, 200), max_size=8))
def test_an_echo_is_scrubbed_in_each_spelling_however_it_is_cut(before, after, cuts):
    hidden = encodings_of(_SECRET)
    for echo in (_SECRET, json.dumps(_SECRET)[1:-1], quote(_SECRET, safe="")):
        text, scrubber = before + echo.encode() + after, Scrubber(hidden)
        pieces = [text[start:end] for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True)]
        assert b"".join([*map(scrubber.feed, pieces), scrubber.finish()]) == before + b"*" * len(echo) + after
    assert scrub(base64.b64encode(before + _SECRET.encode() + after), hidden).count(b"*") >= len(_SECRET)


def test_what_a_scrubber_holds_back_says_nothing_of_the_secret():
    hidden = encodings_of(_SECRET)
    assert len({len(Scrubber(hidden).feed(b"x" * 100 + guess)) for guess in (b"sk-l", b"sk-x")}) == 1
    assert Scrubber(hidden).feed(b"data: sk-l\n\n") == b"data: sk-l\n\n"


def _upstream(**changes):
    keys = {"name": "api", "url": "https://a.test", "methods": ["GET"], "paths": ["/**"], "credential_file": "key"}
    return "[[upstreams]]\n" + "".join(
        f"{key} = {json.dumps(value)}\n" for key, value in (keys | changes).items() if value is not None
    )


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("[network]\npermit = ['http://a.test']", "`permit`"),
        ("[network]\nallow_private = ['10.0.0.5']", "`allow_private`"),
        ("[network]\nallow_private = ['*:80']", "`allow_private`"),
        ("[network]\nprivate_ranges = ['10.0.0.5/8']", "`private_ranges`"),
        (_upstream(url="https://me:hunter22@a.test"), "`url`"),
        (_upstream(methods=["TRACE"]), "upstreams[0].methods"),
        (_upstream(paths=["/a*"]), "`paths`"),
        (_upstream(credential_file="missing"), "`credential_file`"),
        (_upstream(credential_file="firecell.toml"), "one line"),
        (_upstream(credential_file=None, credential_env="hunter22"), "`credential_env`"),
        (_upstream(credential_file=None), "`credential_env`"),
        (_upstream(pass_headers=["Accept-Encoding"]), "`pass_headers`"),
        (_upstream(ca_file="key"), "`ca_file`"),
        (_upstream() * 2, "`name`"),
    ],
)
def test_a_mistake_in_the_settings_names_its_key_and_no_secret(tmp_path, text, named):
    (tmp_path / "key").write_text("hunter22\n")
    (tmp_path / "firecell.toml").write_text(text)
    with pytest.raises(InvalidRequest) as refusal:
        load_config(tmp_path / "firecell.toml")
    assert named in str(refusal.value)
    assert "hunter22" not in str(refusal.value)


def test_credentials_are_offered_for_masking_and_are_in_no_repr(tmp_path):
    (tmp_path / "key").write_text("hunter22\n")
    (tmp_path / "firecell.toml").write_text(_upstream(username="me"))
    config = load_config(tmp_path / "firecell.toml")
    assert config.upstreams[0].header_value == "Basic bWU6aHVudGVyMjI="
    assert {"hunter22", "bWU6aHVudGVyMjI="} <= set(config.secret_values())
    assert "hunter22" not in repr(config)
