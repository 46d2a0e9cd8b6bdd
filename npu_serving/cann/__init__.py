"""Finds Huawei's CANN software, and binds to its libraries."""
