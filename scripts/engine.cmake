# How kvrelay compiles llama-cpp-python, whose source stays as it is. build_engine.py passes this file as
# CMAKE_PROJECT_INCLUDE. It leaves out what kvrelay never loads, and has each library installed once.
if(NOT PROJECT_NAME STREQUAL "llama.cpp")
    return()
endif()

# Defaults, which CMAKE_ARGS overrules.
set(GGML_RPC ON CACHE BOOL "")
# RDMA would carry a lender's traffic past TLS, and the wheel would need libibverbs on every host.
set(GGML_RPC_RDMA OFF CACHE BOOL "")
set(MTMD_VIDEO OFF CACHE BOOL "")
if(GGML_CPU_ALL_VARIANTS)
    set(GGML_BACKEND_DL ON CACHE BOOL "")
    set(GGML_NATIVE OFF CACHE BOOL "")
endif()

set(LLAMA_BUILD_COMMON OFF CACHE BOOL "" FORCE)
# llama.cpp and the binding each install the libraries: send both to the folder from which they are loaded.
set(CMAKE_INSTALL_LIBDIR llama_cpp/lib CACHE STRING "" FORCE)
set(CMAKE_INSTALL_BINDIR llama_cpp/lib CACHE STRING "" FORCE)

# install_locked.py reads this, to compile the next version with the same flags.
file(WRITE "${CMAKE_BINARY_DIR}/cmake_args.txt" "$ENV{CMAKE_ARGS}")
install(FILES "${CMAKE_BINARY_DIR}/cmake_args.txt" DESTINATION llama_cpp/lib)

# Compiles those of a target's sources that match `pattern` as one unit, so that their headers and templates are
# compiled once. Further arguments are compiler options.
function(kvrelay_unit target name pattern)
    get_target_property(folder ${target} SOURCE_DIR)
    get_target_property(sources ${target} SOURCES)
    set(text "")
    foreach(source IN LISTS sources)
        get_filename_component(path "${source}" ABSOLUTE BASE_DIR "${folder}")
        file(RELATIVE_PATH relative "${folder}" "${path}")
        if(relative MATCHES "^(${pattern})\\.cpp$")
            string(APPEND text "#include \"${path}\"\n")
            list(REMOVE_ITEM sources "${source}")
        endif()
    endforeach()
    if(NOT text)
        message(FATAL_ERROR "No source of ${target} matches ${pattern}: adapt ${CMAKE_CURRENT_FUNCTION_LIST_FILE}")
    endif()
    set(unit "${CMAKE_BINARY_DIR}/units/${target}-${name}.cpp")
    file(CONFIGURE OUTPUT "${unit}" CONTENT "${text}" @ONLY)
    set_target_properties(${target} PROPERTIES SOURCES "${sources};${unit}" UNITY_BUILD OFF)
    set_source_files_properties("${unit}" TARGET_DIRECTORY ${target} PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

# All of ggml, and all that loops over tokens, cells or pixels, keeps llama.cpp's own optimisation. Of a template's
# copies the linker takes the first, so the units go from the most optimised to the least.
function(kvrelay_arrange_sources)
    kvrelay_unit(llama cells "llama-(kv-cache.*|memory.*|hparams|io)")
    kvrelay_unit(llama steps "llama-(batch|context|graph|moe-cache)")
    kvrelay_unit(llama text "llama-(vocab|grammar|sampler)|unicode")
    # These load a model, or call ggml once for each node of a graph.
    kvrelay_unit(llama loading "llama|llama-(adapter|arch|chat|model.*|quant)" -O1)
    kvrelay_unit(llama models-a "models/[a-f].*" -O1)
    kvrelay_unit(llama models-g "models/[g-l].*" -O1)
    kvrelay_unit(llama models-m "models/.*" -O1)
    kvrelay_unit(llama tables "unicode-data" -O0)
    if(TARGET mtmd)
        kvrelay_unit(mtmd pixels "mtmd-(image|subcontext)")
        kvrelay_unit(mtmd chunks "mtmd" -O1)
        kvrelay_unit(mtmd models "models/.*|mtmd-graph" -O0)
        kvrelay_unit(mtmd loading "mtmd-model" -O0)
        # kvrelay takes no audio, and decodes images itself.
        kvrelay_unit(mtmd audio "mtmd-audio" -O0)
        kvrelay_unit(mtmd decoders "mtmd-helper|mtmd-helper-gen" -O0)
    endif()
endfunction()

# A wheel holds no links, so each further name of a library would be a copy of it.
function(kvrelay_name_libraries_once)
    foreach(target llama mtmd ggml ggml-base ${GGML_AVAILABLE_BACKENDS})
        if(TARGET ${target})
            set_property(TARGET ${target} PROPERTY VERSION)
            # A back end that was compiled apart asks for ggml-base by its numbered name.
            if(NOT target STREQUAL "ggml-base")
                set_property(TARGET ${target} PROPERTY SOVERSION)
            endif()
        endif()
    endforeach()
endfunction()

cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL kvrelay_arrange_sources)
cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL kvrelay_name_libraries_once)
