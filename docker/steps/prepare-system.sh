#!/bin/sh
# The user, folders and system libraries that every image has.
set -eu

# Paddle links to OpenMP, and its wheel does not bring it. libnghttp2 is for gRPC.
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends libgomp1 libnghttp2-14
rm -rf /var/lib/apt/lists/*

# atc embeds Python, and Huawei's 8.3 bases leave its library off the loader's path. The server
# leads atc to it; this is for an atc that is typed into a shell.
python3 -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))' >/etc/ld.so.conf.d/python.conf
ldconfig

# The account that Huawei's driver expects. Other images use it too, so that volumes are shared.
getent group HwHiAiUser >/dev/null || groupadd --gid 1000 HwHiAiUser
getent passwd HwHiAiUser >/dev/null ||
    useradd --uid 1000 --gid HwHiAiUser --create-home --shell /bin/bash HwHiAiUser

install -d /models
install -d --owner 1000 --group 1000 /cache
# COPY keeps the checkout's modes, and hardened hosts check out with umask 077.
chmod -R a+rX /etc/npu-serving
