# The target `wheel`. The options decide what it requires; its files are always the same.

set(wheel_flags)
if(SERVER AND WITH_GPU)
  message(STATUS "The wheel requires onnxruntime-gpu in place of onnxruntime")
  list(APPEND wheel_flags --gpu)
endif()

set(dist "${PROJECT_BINARY_DIR}/python/dist")
add_custom_target(wheel ALL
  COMMAND "${CMAKE_COMMAND}" -E remove_directory "${dist}"
  COMMAND "${BUILD_PYTHON}" "${PROJECT_SOURCE_DIR}/scripts/build_wheel.py" "${dist}" ${wheel_flags}
  COMMAND "${CMAKE_COMMAND}" -E echo "Install it with: ${BUILD_PYTHON} -m pip install ${dist}/*.whl"
  COMMENT "Building the wheel"
  VERBATIM)

install(DIRECTORY "${dist}" DESTINATION python)
