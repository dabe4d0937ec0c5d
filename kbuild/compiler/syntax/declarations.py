"""Parses declarations."""

from __future__ import annotations

from dataclasses import replace

from kbuild.compiler.syntax import tree
from kbuild.compiler.syntax.cursor import unsupported
from kbuild.compiler.syntax.lexer import Token
from kbuild.compiler.syntax.statements import StatementParser
from kbuild.diagnostics import error

_MODIFIERS = frozenset(
    {"public", "internal", "private", "static", "const", "constexpr", "groupshared", "in", "out", "inout", "no_diff"}
    | {"__ref", "__constref", "uniform", "extern", "export", "__exported", "__extern_cpp", "inline", "override"}
    | {"precise", "volatile", "row_major", "column_major", "__prefix", "__postfix", "__global", "shared"}
    | {"dyn", "some", "globallycoherent"}
)
_INTERNALS = frozenset(
    {"__target_intrinsic", "__intrinsic_op", "__intrinsic_type", "__magic_type"} | {"__func_extension", "__constraint"}
)
_CONTAINERS = {"struct": tree.Struct, "interface": tree.Interface}


class DeclarationParser(StatementParser):
    def declarations(self) -> list[tree.Declaration]:
        """declaration*"""
        return self.until(self.declaration)

    def declaration(self, attributes: dict[str, tree.Attribute] | None = None) -> list[tree.Declaration]:
        if self.accept(";"):
            return []
        prefix = self._prefix(attributes)
        if "constexpr" in prefix.modifiers:
            prefix.modifiers.add("const")
        token, following = self.token, self.peek()
        named = following.kind == "name"
        match token.text:
            case "import" | "__import" | "__include" | "module" | "implementing" if named or following.kind == "string":
                return [self._import(prefix)]
            case "struct" | "interface" if named or following.text == "[":
                return self._container(prefix)
            case "enum" if named:
                return [self._enum(prefix)]
            case "extension" | "__extension":
                return [self._extension(prefix)]
            case "namespace" if named:
                self.advance()
                return [self._namespace()]
            case "typedef" if following.text == "struct":
                return self._typedef_struct(prefix)
            case "typedef" | "typealias" | "associatedtype" if named:
                return [self._alias(prefix)]
            case "using" if named:
                self.advance()
                self.accept("namespace")
                using = tree.Using(token.span, "", prefix, self.type())
                self.expect(";")
                return [using]
            case "let" | "var" if named:
                return self._inferred_variable(prefix)
            case "func" if named:
                self.advance()
                return [self._function(self.function_name(), prefix, None)]
            case "__init":
                return [self._function(self.advance(), prefix, None)]
            case "__subscript":
                return self._subscript(prefix)
            case "property" if named:
                return self._property(prefix)
            case "class" | "cbuffer" | "tbuffer" | "template" if named or following.text == "<":
                raise unsupported(f"`{token.text}`", token.span)
        type = self.type()
        if self.token.text == "operator" or self.peek().text in ("(", "<"):
            return [self._function(self.function_name(), prefix, type)]
        return self._variables(prefix, type)

    def _prefix(self, attributes: dict[str, tree.Attribute] | None = None) -> tree.Prefix:
        """(attributes | modifier | "__generic" generic-parameters)*"""
        prefix = tree.Prefix(attributes=attributes or {}, start=self.token.span)
        while True:
            if self.token.text == "[":
                prefix.attributes |= self.attributes()
            elif self.token.text in _MODIFIERS and (self.peek().kind == "name" or self.peek().text in ("[", "::")):
                prefix.modifiers.add(self.advance().text)
            elif self.accept("__generic"):
                self._generic_parameters(prefix)
            elif self.token.text == "__implicit_conversion":
                prefix.attributes["__implicit_conversion"] = self._attribute()
            elif self.token.text in _INTERNALS:
                help = "use `__target_switch` and `__intrinsic_asm`" if "intrinsic" in self.token.text else None
                raise unsupported(f"`{self.token.text}`", self.token.span, help)
            else:
                return prefix

    def _generic_parameters(self, prefix: tree.Prefix, name: Token | None = None) -> None:
        """("<" generic-parameter,* ">")?"""
        if self.accept("<"):
            prefix.generics += self.separated(lambda: self._generic_parameter(prefix), ">")
        if name and any(parameter.value_type for parameter in prefix.generics):
            self.generic_names.add(name.text)

    def _generic_parameter(self, prefix: tree.Prefix) -> tree.GenericParameter:
        """("let" name (":" type)? | type name | "typename"? name (":" bounds)?) ("=" generic-argument)?"""
        value_type: tree.Expression | None = None
        self.accept("typename")
        is_value = self.accept("let")
        is_pack = self.peek().kind == "name" and self.accept("each")
        self.has_packs |= is_pack
        if is_value:
            name = self.name()
            value_type = self.type() if self.accept(":") else tree.Name(name.span, "int")
        elif self.peek().kind == "name":
            value_type, name = self.type(), self.name()
        else:
            name = self.name()
            self.type_names.add(name.text)
            if self.accept(":"):
                prefix.constraints += self._bounds(tree.Name(name.span, name.text))
        if value_type:
            self.constant_names.add(name.text)
        default = self.generic_argument() if self.accept("=") else None
        return tree.GenericParameter(name.span, name.text, value_type, default, is_pack)

    def _bounds(self, subject: tree.Expression) -> list[tree.Constraint]:
        """type ("&" type)*"""
        bounds = [self.type()]
        while self.accept("&"):
            bounds.append(self.type())
        return [tree.Constraint(bound.span, subject, bound, ":") for bound in bounds]

    def _where_clauses(self, prefix: tree.Prefix) -> None:
        """("where" type (":" bounds ("," bounds)* | "==" type | "(" type ")" "implicit"?))*"""
        while self.accept("where"):
            optional = self.accept("optional")
            subject = self.type()
            if self.accept("=="):
                constraints = [tree.Constraint(subject.span, subject, self.type(), "==")]
            elif self.accept("("):
                constraints = [tree.Constraint(subject.span, self.type(), subject, "(")]
                self.expect(")")
                self.accept("implicit")
            else:
                self.expect(":")
                constraints = self._bounds(subject)
                while self.accept(","):
                    constraints += self._bounds(subject)
            prefix.constraints += [replace(each, relation="?") for each in constraints] if optional else constraints

    def _import(self, prefix: tree.Prefix) -> tree.Import:
        """keyword (string | name ("." name)*) ";" """
        keyword = self.advance().text.replace("__import", "import")
        start = self.token.span
        if self.token.kind == "string":
            path = self.string()
        else:
            path = self.name().text
            while self.accept("."):
                path += "/" + self.name().text
        found = tree.Import(self.since(start), path, prefix, keyword)
        self.expect(";")
        return found

    def _type_name_token(self) -> Token:
        name = self.name()
        self.type_names.add(name.text)
        return name

    def _bases(self) -> list[tree.Expression]:
        """(":" type (("," | "&") type)*)?"""
        bases = [self.type()] if self.accept(":") else []
        while bases and (self.accept(",") or self.accept("&")):
            bases.append(self.type())
        return bases

    def _members(self) -> list[tree.Declaration]:
        """ "{" declaration* "}" """
        depth = self.depth
        self.descend()
        opener = self.expect("{")
        members = self.until(self.declaration, "}")
        self.close(opener)
        self.depth = depth
        return members

    def _container(self, prefix: tree.Prefix) -> list[tree.Declaration]:
        """("struct" | "interface") name generic-parameters bases where-clauses members"""
        kind = _CONTAINERS[self.advance().text]
        prefix.attributes |= self.attributes()
        name = self._type_name_token()
        self._generic_parameters(prefix, name)
        bases = self._bases()
        self._where_clauses(prefix)
        if self.accept(";"):
            return []  # declarations may follow their use anyway
        container = kind(name.span, name.text, prefix, bases, self._members())
        if self.at_name() and self.peek().text in (";", "=", ",") and not self.token.starts_line:
            return [container, *self._variables(tree.Prefix(prefix.modifiers), tree.Name(name.span, name.text))]
        return [container]

    def _typedef_struct(self, prefix: tree.Prefix) -> list[tree.Declaration]:
        """ "typedef" "struct" name? bases members name ";" """
        self.seek(self.position + 2)
        tag = self._type_name_token() if self.at_name() else None
        bases, members, name = self._bases(), self._members(), self._type_name_token()
        self.expect(";")
        struct = tree.Struct(name.span, name.text, prefix, bases, members)
        if tag is None or tag.text == name.text:
            return [struct]
        return [struct, tree.Alias(tag.span, tag.text, prefix, tree.Name(name.span, name.text))]

    def _enum(self, prefix: tree.Prefix) -> tree.Enum:
        """ "enum" "class"? name bases "{" (name ("=" assignment)?),* "}" """
        self.advance()
        self.accept("class")
        name = self._type_name_token()
        bases = self._bases()
        self.expect("{")
        return tree.Enum(name.span, name.text, prefix, bases, self.separated(self._enum_case, "}"))

    def _enum_case(self) -> tree.Declaration:
        name = self.name()
        return tree.Variable(name.span, name.text, tree.Prefix({"static", "const", "public"}), None, self._initial())

    def _extension(self, prefix: tree.Prefix) -> tree.Extension:
        """ "extension" generic-parameters type bases where-clauses members"""
        self.advance()
        self._generic_parameters(prefix)
        target = self.type()
        bases = self._bases()
        self._where_clauses(prefix)
        return tree.Extension(target.span, "", prefix, bases, self._members(), target)

    def _namespace(self) -> tree.Namespace:
        """name (("." | "::") name)* members"""
        depth = self.depth
        self.descend()
        name = self.name()
        members: list[tree.Declaration] = (
            [self._namespace()] if self.accept(".") or self.accept("::") else self._members()
        )
        self.depth = depth
        return tree.Namespace(name.span, name.text, tree.Prefix({"public"}), [], members)

    def _alias(self, prefix: tree.Prefix) -> tree.Alias:
        """("typedef" type name array-suffixes | "typealias" name generic-parameters "=" type
        | "associatedtype" name bases) ";"
        """
        keyword = self.advance().text
        type = self.type() if keyword == "typedef" else None
        name = self._type_name_token()
        if type:
            type = self.array_suffixes(type)
        elif keyword == "typealias":
            self._generic_parameters(prefix, name)
            self.expect("=")
            type = self.conjunction()
        else:
            subject = tree.Name(name.span, name.text)
            prefix.constraints += [tree.Constraint(base.span, subject, base, ":") for base in self._bases()]
            self._where_clauses(prefix)
        self.expect(";")
        return tree.Alias(name.span, name.text, prefix, type)

    def _initial(self) -> tree.Expression | None:
        return self.assignment() if self.accept("=") else None

    def _variable(self, name: Token, prefix: tree.Prefix, type: tree.Expression | None) -> tree.Variable:
        """array-suffixes semantic ("=" assignment)?"""
        type = type and self.with_layout(self.array_suffixes(type), prefix.modifiers)
        bits = self.binary(0) if self._at_width() and self.accept(":") else None
        self._semantic(prefix)
        variable = tree.Variable(name.span, name.text, prefix, type, self._initial(), bits)
        self.variable_names.add(name.text)
        if "const" in prefix.modifiers:
            self.constant_names.add(name.text)
        return variable

    def _at_width(self) -> bool:
        """Whether a bit field's width follows. A name there is a shader's semantic, unless it is a known constant."""
        following = self.peek()
        return following.kind == "number" or following.text == "(" or following.text in self.constant_names

    def _semantic(self, prefix: tree.Prefix) -> None:
        """(":" postfix)?, which only a shader's entry point has a use for."""
        if self.accept(":"):
            self.unary()
            prefix.modifiers.add("semantic")

    def _variables(self, prefix: tree.Prefix, type: tree.Expression) -> list[tree.Declaration]:
        """("*"* name variable),+ ";" """
        variables: list[tree.Declaration] = [self._variable(self._name_or_none(":"), prefix, type)]
        while isinstance(type, tree.PointerTo):  # as in C, a `*` belongs to one name
            type = type.pointee
        while self.accept(","):
            own = tree.PointerTo(type.span, type) if self.accept("*") else type
            variables.append(self._variable(self.name(), prefix, own))
        self.expect(";")
        return variables

    def _inferred_variable(self, prefix: tree.Prefix) -> list[tree.Declaration]:
        """("let" | "var") (name (":" type)? ("=" assignment)?),+ ";" """
        if self.advance().text == "let":
            prefix.modifiers |= {"const", "let"}
        return self.separated(
            lambda: self._variable(self.name(), prefix, self.type() if self.accept(":") else None), ";"
        )

    def _function(self, name: Token, prefix: tree.Prefix, result: tree.Expression | None) -> tree.Function:
        """generic-parameters "(" parameter,* ")" ("->" type)? where-clauses (block | ";")"""
        outer_variables, self.variable_names = self.variable_names, set()
        try:
            self._generic_parameters(prefix, name)
            parameters = self._parameters()
            if self.accept("->"):
                result = self.type()
            if self.token.text == "throws":
                raise unsupported("`throws`", self.token.span, "return an `Optional`")
            self.accept("const")
            if name.text == "__init" and self.token.text == ":":
                help = "assign the fields in its body, and the base as in `(Base)this = Base(...)`"
                raise error("a constructor has no list of initialisers", self.token.span, help)
            self._semantic(prefix)
            self._where_clauses(prefix)
            result = result and self.with_layout(result, prefix.modifiers)
            return tree.Function(name.span, name.text, prefix, parameters, result, self._body())
        finally:
            self.variable_names = outer_variables

    def _body(self) -> tree.Block | None:
        return None if self.accept(";") else self.block()

    def _parameters(self) -> list[tree.Variable]:
        self.expect("(")
        if self.token.text == "void" and self.peek().text == ")":
            self.advance()
        return self.separated(self._parameter, ")")

    def _parameter(self) -> tree.Variable:
        """prefix (type name? | name ":" prefix type) ("=" assignment)?"""
        prefix = self._prefix()
        if self.peek().text == ":":
            name = self.name()
            self.advance()
            prefix.modifiers |= self._prefix().modifiers
            return self._variable(name, prefix, self.conjunction())
        type = self.conjunction() if self.peek().text == "&" and self.peek(2).text in self.type_names else self.type()
        if self.token.text == "&":
            raise error("Slang has no reference parameters", self.token.span, "use `inout`")
        return self._variable(self._name_or_none(",", ")"), prefix, type)

    def _name_or_none(self, *followers: str) -> Token:
        return Token("name", "", self.token.span) if self.token.text in followers else self.name()

    def lambda_(self) -> tree.Expression:
        """ "(" parameter,* ")" "=>" (block | assignment)"""
        start, outer_variables = self.token.span, set(self.variable_names)
        parameters = self._parameters()
        for parameter in parameters:
            if not parameter.name:
                raise error("a lambda's parameter needs a type and a name", parameter.span, "write `(float x) => ...`")
        arrow = self.expect("=>").span
        body = self.block() if self.token.text == "{" else tree.Block(arrow, [tree.Return(arrow, self.assignment())])
        self.variable_names = outer_variables
        return tree.Lambda(self.since(start), tree.Function(arrow, "operator()", tree.Prefix(), parameters, None, body))

    def _subscript(self, prefix: tree.Prefix) -> list[tree.Declaration]:
        """ "__subscript" generic-parameters "(" parameter,* ")" "->" type where-clauses accessors"""
        keyword = self.advance()
        self._generic_parameters(prefix)
        parameters = self._parameters()
        self.expect("->")
        type = self.type()
        self._where_clauses(prefix)
        return self._accessors(tree.Function(keyword.span, "[]", prefix, parameters, type, None))

    def _property(self, prefix: tree.Prefix) -> list[tree.Declaration]:
        """ "property" (name ":" type | type name) accessors"""
        self.advance()
        if self.peek().text == ":":
            name = self.name()
            self.advance()
            type = self.type()
        else:
            type, name = self.type(), self.name()
        return self._accessors(tree.Function(name.span, name.text, prefix, [], type, None))

    def _accessors(self, getter: tree.Function) -> list[tree.Declaration]:
        """ ";" | "{" accessor* "}" """
        if self.accept(";"):
            return [replace(getter, name=f"get {getter.name}")]
        opener = self.expect("{")
        accessors: list[tree.Declaration] = []
        while self.token.text != "}" and self.token.kind != "end":
            accessors.append(self._accessor(getter))
        self.close(opener)
        return accessors

    def _accessor(self, getter: tree.Function) -> tree.Function:
        """prefix ("get" | "set" new-value | "ref") (block | ";")"""
        own = self._prefix()
        if self.token.text not in ("get", "set", "ref"):
            raise self.unexpected("`get`, `set` or `ref`")
        keyword = self.advance()
        prefix = replace(getter.prefix, attributes=getter.prefix.attributes | own.attributes)
        accessor = replace(getter, name=f"{keyword.text} {getter.name}", prefix=prefix)
        if keyword.text != "get" and "nonmutating" not in prefix.attributes:
            prefix.attributes["mutating"] = tree.Attribute(keyword.span, "mutating", [])
        if keyword.text == "set":
            accessor.parameters = [*getter.parameters, self._new_value(keyword, getter.result)]
            accessor.result = None
        accessor.body = self._body()
        return accessor

    def _new_value(self, keyword: Token, type: tree.Expression | None) -> tree.Variable:
        """("(" (name | parameter) ")")?"""
        if not self.accept("("):
            return tree.Variable(keyword.span, "newValue", tree.Prefix(), type, None)
        parameter = self._variable(self.name(), tree.Prefix(), type) if self.peek().text == ")" else self._parameter()
        self.expect(")")
        return parameter
