-- A recipe's kernels can no longer be unsloth, under which a run trained with none.
UPDATE runs SET body = json_set(body, '$.recipe.kernels', 'none')
WHERE json_valid(body) AND lower(trim(json_extract(body, '$.recipe.kernels'))) = 'unsloth';
UPDATE automation SET body = json_set(body, '$.recipe.kernels', 'none')
WHERE json_valid(body) AND lower(trim(json_extract(body, '$.recipe.kernels'))) = 'unsloth';
UPDATE cycles SET body = json_set(body, '$.recipe.kernels', 'none')
WHERE json_valid(body) AND lower(trim(json_extract(body, '$.recipe.kernels'))) = 'unsloth';
