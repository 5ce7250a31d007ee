"""Keeps a store in a bucket that any number of hosts share, and copies stores to and from one."""
