"""The shim redirects calls to `dlsym` and cuBLAS. C programs that use the loader work as they did."""

import os
import subprocess

import pytest
from sandbox import BUILT, LEAN_KERNELS, ROOT, quiet, with_lean_kernels

HEAD = "#define _GNU_SOURCE\n#include <dlfcn.h>\n#include <pthread.h>\n#include <stdio.h>\n#include <string.h>\n"
HEAD += "#include <stdlib.h>\n#include <sys/wait.h>\n#include <unistd.h>\n"
CALL_NEXT = '((int (*)(void))dlsym(RTLD_NEXT, "value"))()'
LIBRARIES = {
    "first": f"int value(void) {{ return 100 + {CALL_NEXT}; }}",
    "second": f"int value(void) {{ return 20 + {CALL_NEXT}; }}",
    "third": "int value(void) { return 3; }",
    # Only a lookup from this library can see its own symbol.
    "plugin": 'int local; int finds_itself(void) { return dlsym(RTLD_DEFAULT, "local") == &local; }',
}
PRODUCT = """
int cublasHgemm(), last_target(void);
int product(void) {
  long handle = 0;
  return cublasHgemm(&handle, 0, 0, 8, 8, 8) ? -1 : last_target();
}
"""
START_CUDA = '((int (*)(int))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuInit"))(0);'
PROGRAM = f"""{PRODUCT}
int value(void);
int main(void) {{
  {START_CUDA}
  const char *left_over = dlerror();
  void *plugin = dlopen("./libplugin.so", RTLD_LAZY);
  printf("%d %d %p\\n", value(), ((int (*)(void))dlsym(plugin, "finds_itself"))(), left_over);
  puts(dlsym(plugin, "cublasGemmEx") ? "found" : dlerror());
  dlclose(plugin);
  printf("%p\\n%d", dlopen("./libplugin.so", RTLD_LAZY | RTLD_NOLOAD), product());
}}
"""
LOOKUPS = "123 1 (nil)\n./libplugin.so: undefined symbol: cublasGemmEx\n(nil)\n"


@pytest.fixture
def build(own, cublas):
    def run(output, source, *flags):
        own.write("source.c", HEAD + source)
        linked = [f"-Wl,-rpath,$ORIGIN:{cublas}", *([cublas / "libcublas.so.13"] if PRODUCT in source else [])]
        shared = ["-shared", "-fPIC"] if output.endswith(".so") else []
        subprocess.run(["cc", *shared, "source.c", "-o", output, *flags, *linked], cwd=own.folder, check=True)

    return run


@pytest.fixture
def run_program(own, build):
    def run(*flags, more="", **variables):
        for name, source in LIBRARIES.items():
            build(f"lib{name}.so", source)
        build("program", PROGRAM + more, "-L.", "-Wl,--no-as-needed", *flags, "-lfirst", "-lsecond", "-lthird")
        return with_lean_kernels(own, "./program", **variables)

    return run


@pytest.mark.parametrize("flags", ["-Wl,-z,lazy", "-Wl,-z,now,-z,relro", "-fno-plt", "-fno-pie -no-pie"])
def test_lookups_find_the_same_and_a_product_gets_the_target(run_program, flags):
    assert run_program(*flags.split()) == LOOKUPS + "8"


@pytest.mark.parametrize("without_plt", ["cublasHgemm", "cublasSgemm_v2", "cublasHgemm cublasSgemm_v2"])
def test_a_library_is_covered_if_only_some_of_its_calls_go_through_the_plt(own, build, without_plt):
    declarations = "".join(f"int {name}() __attribute__((noplt));" for name in without_plt.split())
    other = "int other(void) { long handle = 0; return cublasSgemm_v2(&handle, 0, 0, 8, 8, 8) ? -1 : last_target(); }"
    build("libmixed.so", f"{declarations} int cublasSgemm_v2(); {PRODUCT} {other}")
    main = f'int product(), other(); int main(void) {{ {START_CUDA} printf("%d %d", product(), other()); }}'
    build("program", main, "-L.", "-lmixed")
    assert with_lean_kernels(own, "./program") == "8 8"


def test_a_function_that_a_library_both_calls_and_points_at_is_covered_with_another_linker(own, build):
    libraries = subprocess.check_output(["rustc", "--print", "target-libdir"], cwd=ROOT, text=True).strip()
    other = """
    int other(void) {
      long handle = 0;
      int (*volatile gemm)() = cublasHgemm;
      return gemm(&handle, 0, 0, 8, 8, 8) ? -1 : last_target();
    }
    """
    build("libboth.so", PRODUCT + other, f"-B{libraries}/../bin/gcc-ld", "-fuse-ld=lld")
    main = f'int product(), other(); int main(void) {{ {START_CUDA} printf("%d %d", product(), other()); }}'
    build("program", main, "-L.", "-lboth")
    assert with_lean_kernels(own, "./program") == "8 8"


def test_a_program_whose_own_stub_is_the_address_of_dlsym_works(run_program):
    assert run_program("-fno-pie", "-no-pie", more="void *address(void) { return dlsym; }") == LOOKUPS + "8"


def test_a_program_with_a_sanitizer_works(run_program):
    # AddressSanitizer objects to any preloaded library.
    output = run_program("-fsanitize=address", ASAN_OPTIONS="verify_asan_link_order=0:detect_leaks=0")
    assert output == LOOKUPS + "8"


def test_another_librarys_hooks_keep_their_callers(run_program, build):
    hooks = """
    int cublasHgemm() { return 1; }
    void *dlsym(void *handle, const char *name) {
      void *(*real)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
      return strcmp(name, "cublasGemmEx") ? real(handle, name) : "hooked";
    }
    """
    build("libhooks.so", hooks, "-O2")
    assert run_program("-lhooks") == "123 1 (nil)\nfound\n(nil)\n-1"


def test_threads_can_load_use_and_unload_libraries_at_once(own, build):
    for number in range(4):
        build(f"lib{number}.so", PRODUCT, f"-Wl,-z,relro,-z,{'now' if number % 2 else 'lazy'}")
    program = f"""
    void *work(void *path) {{
      for (int round = 0; round < 300; round++) {{
        void *library = dlopen(path, RTLD_LAZY);
        int target = ((int (*)(void))dlsym(library, "product"))();
        if (target != 8) printf("%d ", target);
        dlclose(library);
      }}
      return 0;
    }}
    int main(void) {{
      {START_CUDA}
      pthread_t threads[4];
      char *paths[] = {{"./lib0.so", "./lib1.so", "./lib2.so", "./lib3.so"}};
      for (int i = 0; i < 4; i++) pthread_create(&threads[i], 0, work, paths[i]);
      for (int i = 0; i < 4; i++) pthread_join(threads[i], 0);
    }}
    """
    build("program", program)
    assert with_lean_kernels(own, "./program") == ""


def test_a_child_can_load_a_library_if_it_was_forked_while_another_thread_looked_one_up(own, build):
    build("libthird.so", LIBRARIES["third"])
    program = f"""
    void *look_up(void *library) {{ for (;;) dlsym(library, "puts"); }}
    int main(void) {{
      {START_CUDA}
      pthread_t thread;
      pthread_create(&thread, 0, look_up, dlopen("libc.so.6", RTLD_NOW));
      for (int round = 0, status; round < 300; round++) {{
        if (!fork()) _exit(!dlopen("./libthird.so", RTLD_NOW));
        if (wait(&status) < 0 || status) return 1;
      }}
    }}
    """
    build("program", program)
    assert with_lean_kernels(own, "./program") == ""


def test_cublas_can_be_unloaded_and_loaded_again_and_a_plugins_own_hook_keeps_its_caller(own, build):
    build("libhook.so", "int cublasHgemm() { return 1; }")
    build("libhooked.so", PRODUCT, "-L.", "-Wl,--no-as-needed,-z,lazy", "-lhook")
    build("libplain.so", PRODUCT)
    program = f"""
    int main(void) {{
      {START_CUDA}
      for (int round = 0; round < 3; round++) {{
        void *library = dlopen(round == 1 ? "./libhooked.so" : "./libplain.so", RTLD_LAZY);
        int (*product)(void) = dlsym(library, "product");
        dlopen("./missing.so", RTLD_NOW);
        int target = product();
        printf("%d %.12s ", target, dlerror());
        dlclose(library);
        printf("%p\\n", dlopen("libcublas.so.13", RTLD_LAZY | RTLD_NOLOAD));
      }}
    }}
    """
    build("program", program)
    lines = with_lean_kernels(own, "./program").splitlines()
    assert lines == [f"{target} ./missing.so (nil)" for target in (8, -1, 8)]


def test_an_allocator_and_an_ifunc_resolver_can_look_symbols_up(own, build):
    resolver = """
    void *look_up(void);
    static int answer(void) { return 7; }
    static void *choose(void) { return look_up() ? answer : 0; }
    static int chosen(void) __attribute__((ifunc("choose")));
    int value(void) { return chosen() + !dlsym(RTLD_DEFAULT, "puts"); }
    """
    build("libresolver.so", resolver, "-Wl,-z,relro,-z,now")
    program = f"""
    void *libc, *__libc_malloc(size_t);
    int is_inside;
    void *look_up(void) {{ return dlsym(libc, "puts"); }}
    void *malloc(size_t size) {{
      if (is_inside++) abort();
      if (libc) look_up();
      is_inside--;
      return __libc_malloc(size);
    }}
    int main(void) {{
      {START_CUDA}
      libc = dlopen("libc.so.6", RTLD_NOW);
      printf("%d", ((int (*)(void))dlsym(dlopen("./libresolver.so", RTLD_NOW), "value"))());
    }}
    """
    build("program", program, "-rdynamic")
    assert with_lean_kernels(own, "./program") == "7"


def test_with_glibc_2_17_the_preload_library_and_the_hook_load_and_the_shim_is_left_out_quietly(own, build):
    root = os.environ["GPUSHARE_TEST_OLD_GLIBC"]
    program = f"""
    int main(void) {{
      void *hook = dlopen("{BUILT}/libgpushare_cuda_hook.so", RTLD_NOW);
      int result = ((int (*)(void))dlsym(hook, "InitializeInjection"))();
      printf("%d %p", result, dlerror());
    }}
    """
    loader = f"-Wl,--dynamic-linker={root}/lib64/ld-linux-x86-64.so.2,--disable-new-dtags,-rpath,{root}/lib64"
    build("program", program, f"--sysroot={root}", f"-B{root}/usr/lib64", f"-L{root}/usr/lib64", loader, "-ldl")
    assert quiet(own.command("./program", **LEAN_KERNELS)) == "1 (nil)"
