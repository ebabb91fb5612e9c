"""The op generator, the native build and the `paddle-ext` command.

Installed as `paddle_ext_codegen`. It imports neither Paddle nor `paddle_ext`, because the build
runs it. Only the command is public.
"""
