"""Stand-ins for llama-server and for its source tree."""

import json
from pathlib import Path

HELP = """\
----- common params -----

-h,    --help, --usage                  print usage and exit
-m,    --model FNAME                    model path to load
-ctk,  --cache-type-k TYPE              KV cache data type for K, see also --cache-type-v
                                        allowed values: f32, f16, q8_0

                                        - a bullet (default: f16)
-kvu,  --kv-unified, -no-kvu, --no-kv-unified
                                        use single unified KV buffer
--draft, --draft-max N                  this is old: the argument has been
                                        removed. use --spec-draft-n-max
--list-devices                          print list of available devices and exit


----- example-specific params -----

--port PORT                             port to listen
"""


def write_server(folder: Path, devices: str = "(none)") -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    server = folder / "llama-server"
    server.write_text(
        f"""#!/bin/sh
case "$1" in
  --help) echo '{HELP}' ;;
  --version) echo 'version: 7000 (abc1234)' >&2 ;;
  --list-devices) echo 'Available devices:'; echo '  {devices}' ;;
esac
"""
    )
    server.chmod(0o755)
    return server


def write_source_tree(tree: Path) -> Path:
    """A CMake project shaped like llama.cpp's: programs in bin/, whose help lies in a shared library."""
    tree.mkdir()
    (tree / "help.c").write_text(f"const char *help(void) {{ return {json.dumps(HELP)}; }}\n")
    (tree / "main.c").write_text(
        "int puts(const char *); const char *help(void);\nint main(void) { puts(help()); return 0; }\n"
    )
    (tree / "CMakeLists.txt").write_text(
        """cmake_minimum_required(VERSION 3.14)
project(fake C)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
add_library(llama SHARED help.c)
foreach(program llama-server llama-quantize)
  add_executable(${program} main.c)
  target_link_libraries(${program} llama)
endforeach()
"""
    )
    return tree
