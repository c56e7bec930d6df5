#pragma once

#include <array>
#include <type_traits>
#include <vector>

#include "core/fail.hpp"
#include "table/results.hpp"

// The table of operations, through which C++ functions and every front end call. A definition is a struct of a call's
// arguments, with:
//
//   static constexpr Traits kTraits;
//   void list(const Visitor& each);       // names its parameters
//   Checked check(const Context&) const;  // every check that needs no data; without it, Checked is the Context
//   void infer(Results&) const;           // declares a rule for each result
//   void run(Checked&, Results&) const;   // computes, with its workspace from the context's allocator
//
// `check` and `infer` also take descriptions, and `infer` must not rely on `check` having run.
namespace sumexp::table {

struct Traits {
  const char* name;
  // Takes the upstream gradients, and whichever of this one's arguments it names, which autodiff must keep.
  const char* backward = nullptr;
  std::array<const char*, 4> differentiates = {};  // the parameters that `backward` has gradients for
  bool has_several_results = false;                // or may have
  bool is_internal = false;                        // front ends make no operator of it
  const char* name_in_errors = name;
};

// A call of any operation, for front ends.
class AnyCall {
 public:
  virtual ~AnyCall() = default;
  virtual void list(const Visitor& each) = 0;
  virtual void infer(Results& results, bool checks) = 0;
  virtual void run(Results& results) = 0;
};

struct Operation : Traits {
  // Gives `body` a call with the default arguments.
  void (*with_call)(const std::function<void(AnyCall&)>& body);
};

std::vector<Operation>& operations();

// Runs `body` on a context whose scratch has no memory, and adds the workspace that it needed to the explanation.
void explain_workspace(Results& results, const std::function<void(const Context&)>& body);

template <class Definition>
auto check(const Definition& definition, const Context& context) {
  if constexpr (requires { definition.check(context); }) {
    return definition.check(context);
  } else {
    return context;
  }
}

template <class Definition>
void infer(Definition& definition, Results& results) {
  definition.infer(results);
  if (results.is_given()) results.check_given([&](const Visitor& each) { definition.list(each); });
}

template <class Definition>
void run(Definition& definition, Results& results) {
  const auto run_in = [&](const Context& context) {
    auto checked = check(definition, context);
    infer(definition, results);
    definition.run(checked, results);
    for (int i = 0; i < results.count(); ++i) results[i];  // while the rules can still be followed
  };
  results.context().explanation == nullptr ? run_in(results.context()) : explain_workspace(results, run_in);
}

// For a public C++ function, whose `name` starts its errors. `out` receives the result at `index`.
template <class Definition>
Results call_as(const char* name, Definition&& definition, const Context& context, const std::optional<View>& out = {},
                int index = 0) {
  return named(name, [&] {
    Results results(context, out, index);
    run(definition, results);
    return results;
  });
}

template <class Definition>
Results call(Definition&& definition, const Context& context, const std::optional<View>& out = {}, int index = 0) {
  return call_as(std::remove_cvref_t<Definition>::kTraits.name_in_errors, definition, context, out, index);
}

template <class Definition>
class CallOf : public AnyCall {
 public:
  static void lend_to(const std::function<void(AnyCall&)>& body) {
    CallOf call;
    body(call);
  }
  void list(const Visitor& each) override { definition_.list(each); }
  void infer(Results& results, bool checks) override {
    if (checks) check(definition_, results.context());
    table::infer(definition_, results);
  }
  void run(Results& results) override { table::run(definition_, results); }

 private:
  Definition definition_;
};

// A static object of this type puts the definitions into the table.
template <class... Definitions>
struct Entries {
  Entries() noexcept { (operations().push_back({Definitions::kTraits, CallOf<Definitions>::lend_to}), ...); }
};

}  // namespace sumexp::table
