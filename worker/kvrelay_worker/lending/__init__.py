"""Layers on other machines: llama.cpp's RPC back end, carried under the cluster's credentials and watched.

    llama.cpp in the worker ─loopback─ a tunnel process ═TLS═ `kvrelay lend` ─loopback─ llama.cpp's server

A loan is two connections to the lender's port: one for pulses, and one for llama.cpp's commands.
"""
