! The forces on atoms, from a model that takes float64[atoms, 3] and gives their energy.
!
!   gfortran forces.f90 -Lpt2kit/lib -lpt2kit -Wl,-rpath,"$PWD/pt2kit/lib" -o forces
!   ./forces potential.pt2
program forces
  use, intrinsic :: iso_c_binding
  use, intrinsic :: iso_fortran_env, only: error_unit
  implicit none

  interface
    integer(c_int) function pt2kit_open(path, options, archive) bind(c)
      import
      character(kind=c_char) :: path(*)
      type(c_ptr), value :: options
      type(c_ptr) :: archive
    end function
    integer(c_int) function pt2kit_session_new(archive, session) bind(c)
      import
      type(c_ptr), value :: archive
      type(c_ptr) :: session
    end function
    integer(c_int) function pt2kit_from_buffer(data, dtype, sizes, rank, tensor) bind(c)
      import
      type(c_ptr), value :: data
      character(kind=c_char) :: dtype(*)
      integer(c_int64_t) :: sizes(*)
      integer(c_size_t), value :: rank
      type(c_ptr) :: tensor
    end function
    integer(c_int) function pt2kit_to_buffer(tensor, dtype, data, bytes) bind(c)
      import
      type(c_ptr), value :: tensor, data
      character(kind=c_char) :: dtype(*)
      integer(c_size_t), value :: bytes
    end function
    integer(c_int) function pt2kit_run(session, name, inputs, given, outputs, wanted) bind(c)
      import
      type(c_ptr), value :: session, name
      type(c_ptr) :: inputs(*), outputs(*)
      integer(c_size_t), value :: given, wanted
    end function
    subroutine pt2kit_record_gradients(is_on) bind(c)
      import
      integer(c_int), value :: is_on
    end subroutine
    integer(c_int) function pt2kit_require_gradient(tensor) bind(c)
      import
      type(c_ptr), value :: tensor
    end function
    integer(c_int) function pt2kit_backward(output, gradient) bind(c)
      import
      type(c_ptr), value :: output, gradient
    end function
    integer(c_int) function pt2kit_take_gradient(tensor, gradient) bind(c)
      import
      type(c_ptr), value :: tensor
      type(c_ptr) :: gradient
    end function
    subroutine pt2kit_value_free(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end subroutine
    subroutine pt2kit_session_free(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end subroutine
    subroutine pt2kit_archive_free(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end subroutine
    type(c_ptr) function pt2kit_last_error() bind(c)
      import
    end function
    integer(c_size_t) function strlen(text) bind(c)
      import
      type(c_ptr), value :: text
    end function
  end interface

  character(*), parameter :: float64 = "float64"//c_null_char
  integer, parameter :: atoms = 4
  real(c_double), target :: positions(3, atoms), slopes(3, atoms)
  type(c_ptr) :: archive, session, input(1), energy(1), gradient
  character(4096) :: path

  positions = reshape([0, 0, 0, 11, 0, 1, 2, 12, 0, 3, 4, 10]/10d0, shape(positions))
  call get_command_argument(1, path)
  call check(pt2kit_open(trim(path)//c_null_char, c_null_ptr, archive))
  call check(pt2kit_session_new(archive, session))

  ! A column-major array is a row-major tensor with its sizes reversed, so nothing is copied.
  call check(pt2kit_from_buffer(c_loc(positions), float64, int([atoms, 3], c_int64_t), &
                                2_c_size_t, input(1)))
  call check(pt2kit_require_gradient(input(1)))
  call pt2kit_record_gradients(1)
  call check(pt2kit_run(session, c_null_ptr, input, 1_c_size_t, energy, 1_c_size_t))
  call check(pt2kit_backward(energy(1), c_null_ptr))
  call check(pt2kit_take_gradient(input(1), gradient))
  call check(pt2kit_to_buffer(gradient, float64, c_loc(slopes), c_sizeof(slopes)))
  print "(3es24.15)", -slopes

  call pt2kit_value_free(gradient)
  call pt2kit_value_free(energy(1))
  call pt2kit_value_free(input(1))
  call pt2kit_session_free(session)
  call pt2kit_archive_free(archive)

contains

  subroutine check(status)
    integer(c_int), intent(in) :: status
    character(kind=c_char), pointer :: message(:)
    if (status == 0) return
    call c_f_pointer(pt2kit_last_error(), message, [strlen(pt2kit_last_error())])
    write (error_unit, "(*(a))") message
    stop 1
  end subroutine

end program
