if(NOT TARGET hvd::hvd)
  get_filename_component(_hvd_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(hvd::hvd SHARED IMPORTED)
  set_target_properties(hvd::hvd PROPERTIES
    IMPORTED_LOCATION "${_hvd_prefix}/lib/libhvd.so"
    INTERFACE_INCLUDE_DIRECTORIES "${_hvd_prefix}/include")
  unset(_hvd_prefix)
endif()
