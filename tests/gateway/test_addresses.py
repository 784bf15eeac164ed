"""The address guard, as a pure function: nothing here opens a socket."""

from ipaddress import ip_network

import pytest

from tilewire_gateway.addresses import may_connect

PUBLIC = "8.8.8.8 100.128.0.1 172.32.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::808:808"
NOT_PUBLIC = """
    0.0.0.0 127.0.0.1 127.9.9.9 10.0.0.1 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1
    168.63.129.16 192.0.0.192 198.18.0.1 224.0.0.1 239.1.1.1 240.0.0.1 255.255.255.255
    :: ::1 fe80::1 fe80::1%eth0 fec0::1 fd00:ec2::254 ff02::1 ff0e::1 2001:db8::1
    ::ffff:127.0.0.1 ::ffff:a9fe:a9fe ::127.0.0.1 ::ffff:0:7f00:1 64:ff9b::a00:1 64:ff9b:1::1
    2002:7f00:1:: 2001:0:808:808::1
    2130706433 0x7f000001 0177.0.0.1 127.1 010.0.0.1 localhost
"""


@pytest.mark.parametrize("host", PUBLIC.split())
def test_public_addresses_pass(host):
    assert may_connect(host)


@pytest.mark.parametrize("host", NOT_PUBLIC.split())
def test_no_others_do(host):
    assert not may_connect(host)


def test_a_named_network_opens_that_one_alone():
    opened = [ip_network("10.1.0.0/16"), ip_network("fd00:1::/32")]
    hosts = ["10.1.2.3", "::ffff:10.1.2.3", "fd00:1::5", "8.8.8.8", "10.2.0.1", "fd00:2::5"]
    assert [may_connect(host, opened) for host in hosts] == [True] * 4 + [False] * 2
