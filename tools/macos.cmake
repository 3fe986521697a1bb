# Cross-compiles for macOS on arm64 with Zig's clang, which brings that system's headers.
# It takes this machine's Python headers, so what it builds only shows that the sources compile.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_CXX_COMPILER python-zig c++ -target aarch64-macos.11.0)
set(CMAKE_CXX_COMPILER_LAUNCHER "")  # Zig already caches.
set(CMAKE_CXX_ARCHIVE_CREATE "python-zig ar qcs <TARGET> <OBJECTS>")
set(CMAKE_CXX_ARCHIVE_FINISH "")
set(CMAKE_INSTALL_NAME_TOOL false)  # CMake asks for one, and only an install would call it.
# Zig cannot read nanobind's list of Python's symbols, so replace the link rule. The call is
# deferred because the platform's rule would otherwise override this one.
cmake_language(DEFER CALL set CMAKE_CXX_CREATE_SHARED_MODULE "python-zig c++ -target aarch64-macos.11.0 \
  -shared -undefined dynamic_lookup -o <TARGET> <OBJECTS> <LINK_LIBRARIES>")
